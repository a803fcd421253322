// The calls that kernels make. Each checks its arguments, then takes its rank's route.
//
// All threads of the group make a call together, with the same arguments, and get the same result.
// The group synchronises on the way in and on the way out.
#pragma once

#include "group.cuh"
#include "queues.cuh"

namespace halyard::device {

template <class Group = Thread, u32 Routes = ALL_ROUTES> class Context {
  public:
    // Any number of groups may use the context `index` at once.
    HALYARD_INLINE explicit Context(const Handle &handle, u32 index = 0, Group group = {})
        : handle_(handle), index_(index), group_(group) {}

    // The same context, for calls by another group.
    template <class Other> HALYARD_INLINE Context<Other, Routes> with(Other group) const {
        return Context<Other, Routes>(handle_, index_, group);
    }

    HALYARD_INLINE Remote at(const Window &window, int rank, u64 offset = 0) const {
        halyard_window_peer peer = {};
        if (is_usable() && window.peers && u32(rank) < u32(handle_.ranks))
            peer = detail::look_up(window.peers + rank);
        return {peer.mapped, offset, window.size, window.index, rank, u32(peer.route), window.atomic_route};
    }

    HALYARD_INLINE Remote signal_at(int rank, u32 index) const {
        return cell_at(rank, index, handle_.signals);
    }

    // Whether `rank` has died or closed. One thread may call it alone.
    HALYARD_INLINE bool is_lost(int rank) const {
        return is_usable() && u32(rank) < u32(handle_.ranks) && watch().is_lost(rank);
    }

    // Returns when the source may be overwritten.
    HALYARD_INLINE Status put(const Remote &to, const Local &from, u64 bytes, const Signal &signal = {},
                              const Options &options = {}) const {
        return put_as<true>(to, from, bytes, signal, options);
    }

    // The source stays lent until a flush, a quiet or the counter says otherwise.
    HALYARD_INLINE Status start_put(const Remote &to, const Local &from, u64 bytes,
                                    const Signal &signal = {}, const Options &options = {}) const {
        return put_as<false>(to, from, bytes, signal, options);
    }

    // Stores 1, 2, 4 or 8 aligned bytes in one piece. It lends nothing, so it never has to block.
    template <class T>
    HALYARD_INLINE Status put_value(const Remote &to, T value, const Signal &signal = {},
                                    const Options &options = {}) const {
        const bool placed = admits(to, sizeof(T), sizeof(T));
        if (!detail::usually(placed, admits(to.rank, signal), admits(options)))
            return placed ? check(to.rank, signal, options) : refuse(to, sizeof(T));
        return by_leader(options, [&] {
            if (is_direct(to.route)) return store_direct(to, value, signal, options);
            return queued([&](auto queue) {
                return queue.store(to, detail::to_bits(value), sizeof(T), signal, options);
            });
        });
    }

    HALYARD_INLINE Status get(const Local &into, const Remote &from, u64 bytes,
                              const Options &options = {}) const {
        return get_as<true>(into, from, bytes, options);
    }

    // The bytes are there after a quiet, or when the counter rises.
    HALYARD_INLINE Status start_get(const Local &into, const Remote &from, u64 bytes,
                                    const Options &options = {}) const {
        return get_as<false>(into, from, bytes, options);
    }

    template <class T> HALYARD_INLINE Status get_value(const Remote &from, T &value) const {
        if (!admits(from, sizeof(T), sizeof(T))) return value = detail::from_bits<T>(0), refuse(from, sizeof(T));
        return yielding(value, [&](T &found) {
            if (!is_direct(from.route)) {
                return fetch(from.rank, found, [&](auto &queue, const Local &result) {
                    return queue.get(result, from, sizeof(T), {Scope::System});
                });
            }
            found = load_relaxed(reinterpret_cast<T *>(from.base + from.offset), Scope::System);
            return Status::Ok;
        });
    }

    // `T` is a 32- or 64-bit integer. Only CompareSwap looks at `expected`.
    template <class T>
    HALYARD_INLINE Status atomic(Atomic operation, const Remote &word, T value,
                                 detail::Same<T> expected = 0, const Options &options = {}) const {
        return atomic_into(nullptr, operation, word, value, expected, options);
    }

    // The word's earlier value is at `result` after a quiet, or when the counter rises.
    template <class T>
    HALYARD_INLINE Status start_fetch_atomic(const Local &result, Atomic operation, const Remote &word,
                                             T value, detail::Same<T> expected = 0,
                                             const Options &options = {}) const {
        if (!result.holds(sizeof(T)) || result.offset % sizeof(T)) return refuse(result, sizeof(T));
        return atomic_into(&result, operation, word, value, expected, options);
    }

    template <class T>
    HALYARD_INLINE Status fetch_atomic(T &earlier, Atomic operation, const Remote &word,
                                       detail::Same<T> value, detail::Same<T> expected = 0) const {
        if (!admits_atomic<T>(operation, word)) return earlier = 0, refuse(word, sizeof(T));
        return yielding(earlier, [&](T &found) {
            if (is_direct(word.atomic_route)) {
                found = atomic_relaxed(operation, word.pointer<T>(), value, scope(), expected);
                return Status::Ok;
            }
            leave_direct(word);
            return fetch(word.rank, found, [&](auto &queue, const Local &result) {
                return queue.atomic(operation, word, sizeof(T), value, expected, &result, {});
            });
        });
    }

    // Whoever sees it sees all that the group has put to that rank through this context.
    HALYARD_INLINE Status signal(const Signal &signal, const Options &options = {}) const {
        if (signal.kind == Signal::None) return refuse(signal.word, 8);
        if (Status status = check(signal.word.rank, signal, options); status != Status::Ok) return status;
        return by_leader(options, [&] {
            if (is_direct(signal.word.route)) return conclude(signal, options, options.given);
            return queued([&](auto queue) { return queue.signal(signal, options); });
        });
    }

    HALYARD_INLINE Status read_signal(u32 index, u64 &value) const {
        return read_cell(HALYARD_DEVICE_SIGNAL, index, value);
    }

    HALYARD_INLINE Status wait_signal(u32 index, u64 expected, const Wait &wait = {}) const {
        return on_cell(HALYARD_DEVICE_SIGNAL, index, [&](Cell *cell) {
            return await(HALYARD_DEVICE_SIGNAL, index, cell, expected, wait);
        });
    }

    // Waits for `count` more than the signal's shadow, which then moves up by `count`.
    HALYARD_INLINE Status wait_next(u32 index, u64 count = 1, const Wait &wait = {}) const {
        return on_cell(HALYARD_DEVICE_SIGNAL, index, [&](Cell *cell) {
            const u64 expected = load_relaxed(&cell->shadow, Scope::Gpu) + count;
            const Status status = await(HALYARD_DEVICE_SIGNAL, index, cell, expected, wait);
            if (status == Status::Ok) store_relaxed(&cell->shadow, expected, Scope::Gpu);
            return status;
        });
    }

    // Zeroes the signal and its shadow. No update may be on its way.
    HALYARD_INLINE Status reset_signal(u32 index) const { return reset_cell(HALYARD_DEVICE_SIGNAL, index); }

    HALYARD_INLINE Status read_signal(const Local &word, u64 &value) const {
        if (!admits_signal(word)) return value = 0, refuse(word, 8);
        return yielding(value, [&](u64 &found) { return found = read(word), acquire(); });
    }

    HALYARD_INLINE Status wait_signal(const Local &word, u64 expected, const Wait &wait = {}) const {
        if (!admits_signal(word)) return refuse(word, 8);
        return by_leader({}, [&] {
            return await(HALYARD_DEVICE_ADDRESS, word.window, word.offset, expected, wait,
                         [&] { return read(word); });
        });
    }

    HALYARD_INLINE Status reset_signal(const Local &word) const {
        if (!admits_signal(word)) return refuse(word, 8);
        return by_leader({}, [&] {
            store_relaxed(reinterpret_cast<u64 *>(word.pointer), 0, Scope::System);
            // The proxy must find the zero when a later update makes it read the word.
            return device::fence(Scope::System), Status::Ok;
        });
    }

    HALYARD_INLINE Status read_counter(u32 index, u64 &value) const {
        return read_cell(HALYARD_DEVICE_COUNTER, index, value);
    }

    HALYARD_INLINE Status wait_counter(u32 index, u64 expected, const Wait &wait = {}) const {
        return on_cell(HALYARD_DEVICE_COUNTER, index, [&](Cell *cell) {
            Status collected = Status::Ok;
            const Status status = await(HALYARD_DEVICE_COUNTER, 0, index, expected, wait, [&] {
                const u64 seen = detail::sum_of(cell, scope());
                if (!has_reached(seen, expected)) collected = collect(index);
                return collected == Status::Ok ? seen : expected;
            });
            return collected == Status::Ok ? status : collected;
        });
    }

    HALYARD_INLINE Status reset_counter(u32 index) const { return reset_cell(HALYARD_DEVICE_COUNTER, index); }

    // Waits until `ready()` is true in every thread of the group.
    template <class Ready> HALYARD_INLINE Status wait_until(Ready ready, const Wait &wait = {}) const {
        if (!is_usable()) return refuse();
        return agree(await(HALYARD_DEVICE_CONDITION, 0, 0, 1, wait, [&] { return u64(bool(ready())); }));
    }

    // At each rank, the group's earlier operations take effect before its later ones.
    HALYARD_INLINE Status fence() const {
        if (!is_usable()) return refuse();
        return by_leader({Scope::Thread, Routes & DIRECT ? scope() : Scope::Thread}, [&] {
            return has_queue() ? queued([](auto queue) { return queue.fence(); }) : Status::Ok;
        });
    }

    // Waits until the sources of earlier puts may be overwritten.
    HALYARD_INLINE Status flush() const {
        if (!is_usable()) return refuse();
        return by_leader({}, [&] {
            return has_queue() ? queued([](auto queue) { return queue.flush(); }) : Status::Ok;
        });
    }

    // Waits until earlier operations have taken effect, and tells of any that failed.
    HALYARD_INLINE Status quiet() const { return quiet_range(index_, 1); }

    // The same for every context.
    HALYARD_INLINE Status quiet_all() const { return quiet_range(0, handle_.contexts); }

    // A quiet, then a wait until each member has entered. One group at a time may be in a
    // context's barrier, and all members use the same context.
    HALYARD_INLINE Status barrier(const Team &team, u64 timeout_ns = 0) const {
        if (!is_usable()) return refuse();
        if (team.index < 0 || team.index >= team.size || team.first < 0 || team.stride < 1 ||
            team.first + long(team.size - 1) * team.stride >= handle_.ranks)
            return watch().fail(Status::Invalid, HALYARD_DEVICE_BARRIER, ANY_RANK, 0, index_, 0, 0);
        Status status = quiet();
        if (status != Status::Ok) return status;

        // Each pair of ranks counts the barriers that it has shared, so teams may overlap.
        const u32 first = handle_.signals + handle_.counters + index_ * handle_.ranks;
        HALYARD_ROLLED for (int i = group_.rank(); i < team.size; i += group_.size()) {
            const Remote arrival = cell_at(member(team, i), first + handle_.rank, ~0u);
            status = worse(status, with(Thread()).signal(increment(arrival)));
        }
        HALYARD_ROLLED for (int i = group_.rank(); i < team.size; i += group_.size()) {
            Cell *cell = handle_.cells + first + member(team, i);
            const u64 expected = atomic_relaxed(Atomic::Add, &cell->shadow, 1, Scope::Gpu) + 1;
            if (status == Status::Ok)
                status = await(HALYARD_DEVICE_BARRIER, index_, cell, expected, {member(team, i), timeout_ns});
        }
        return agree(status);
    }

  private:
    using Cell = halyard_device_cell;

    template <class Call> HALYARD_INLINE Status queued(Call call) const {
        return detail::with_queue<Routes>(handle_, index_, call);
    }

    HALYARD_INLINE Status acquire() const { return detail::acquire_arrivals<Routes>(handle_, index_); }
    HALYARD_INLINE Status collect(u32 counter) const { return detail::collect_counter<Routes>(handle_, index_, counter); }

    // A kernel that lacks the queued route has put nothing into it.
    HALYARD_INLINE bool has_queue() const { return handle_.queued_route & Routes; }

    static HALYARD_INLINE bool is_direct(u32 route) { return (Routes & DIRECT) && route == DIRECT; }
    static HALYARD_INLINE Status worse(Status one, Status other) { return one > other ? one : other; }
    HALYARD_INLINE Scope scope() const { return handle_.scope == u32(Scope::Gpu) ? Scope::Gpu : Scope::System; }
    HALYARD_INLINE detail::Watch watch() const { return {handle_.state, handle_.fault, index_}; }
    HALYARD_INLINE Status agree(Status status) const { return Status(group_.greatest(u32(status))); }

    HALYARD_INLINE bool is_usable() const {
        return handle_.version == HALYARD_DEVICE_VERSION && index_ < handle_.contexts;
    }

    HALYARD_INLINE bool admits(const Remote &at, u64 bytes, u32 alignment = 1) const {
        return detail::usually(detail::fits(at.offset, bytes, at.size, is_usable() && (at.route & Routes)),
                               at.offset % alignment == 0);
    }

    HALYARD_INLINE bool admits(int rank, const Signal &signal) const {
        return signal.kind == Signal::None || detail::usually(admits(signal.word, 8, 8), signal.word.rank == rank);
    }

    HALYARD_INLINE bool admits(const Options &options) const {
        return options.counter == NO_COUNTER || u32(options.counter) < handle_.counters;
    }

    template <class T> HALYARD_INLINE bool admits_atomic(Atomic operation, const Remote &word) const {
        static_assert((sizeof(T) == 4 || sizeof(T) == 8) && T(1) / 2 == 0, "a 32- or 64-bit integer");
        return admits(word, sizeof(T), sizeof(T)) && word.window && operation <= Atomic::CompareSwap;
    }

    HALYARD_INLINE bool admits_signal(const Local &word) const {
        return is_usable() && word.holds(8) && word.offset % 8 == 0;
    }

    HALYARD_INLINE Status check(int rank, const Signal &signal, const Options &options) const {
        if (!admits(rank, signal)) return refuse(signal.word, 8);
        if (!admits(options))
            return refuse(HALYARD_DEVICE_COUNTER, handle_.rank, 0, options.counter, 0, handle_.counters);
        return Status::Ok;
    }

    HALYARD_INLINE Status refuse(u32 subject, int peer, u32 window, u64 index, u64 bytes, u64 size,
                                 Status status = Status::Invalid) const {
        if (!is_usable()) return refuse();
        return watch().fail(status, subject, peer, window, index, bytes, size);
    }

    HALYARD_INLINE Status refuse() const {
        // With another version's layout, not even the fault's place is known.
        if (handle_.version != HALYARD_DEVICE_VERSION) return Status::Invalid;
        return watch().fail(Status::Invalid, HALYARD_DEVICE_CONTEXT, ANY_RANK, 0, index_, 0, handle_.contexts);
    }

    HALYARD_INLINE Status refuse(const Remote &at, u64 bytes) const {
        const Status status = at.route && !(at.route & Routes) ? Status::NoRoute : Status::Invalid;
        const u32 unit = at.window ? 1 : sizeof(Cell);
        return refuse(at.window ? HALYARD_DEVICE_ADDRESS : HALYARD_DEVICE_SIGNAL, at.rank, at.window,
                      at.offset / unit, bytes, at.size / unit, status);
    }

    HALYARD_INLINE Status refuse(const Local &at, u64 bytes) const {
        return refuse(HALYARD_DEVICE_ADDRESS, handle_.rank, at.window, at.offset, bytes, at.size);
    }

    HALYARD_INLINE void enter(const Options &options) const {
        group_.sync();
        if (options.required > options.given && group_.rank() == 0) device::fence(options.required);
    }

    template <class Call> HALYARD_INLINE Status by_leader(const Options &options, Call call) const {
        enter(options);
        return agree(group_.rank() == 0 ? call() : Status::Ok);
    }

    template <class T, class Call> HALYARD_INLINE Status yielding(T &value, Call call) const {
        T found = detail::from_bits<T>(0);
        const Status status = by_leader({}, [&] { return call(found); });
        value = detail::from_bits<T>(group_.broadcast(detail::to_bits(found)));
        return status;
    }

    HALYARD_INLINE Status copy_direct(char *to, const char *from, u64 bytes, const Signal &signal,
                                      const Options &options) const {
        enter(options);
        copy(group_, to, from, bytes);
        return by_leader({}, [&] { return conclude(signal, options, Scope::Thread); });
    }

    // Whether one indivisible store can set a signal and the word after it. That needs no fence,
    // unless earlier writes have yet to be released.
    HALYARD_INLINE bool are_a_pair(const Signal &signal, const Remote &to, const Options &options) const {
        const Remote &word = signal.word;
        return options.given >= scope() && signal.kind == Signal::Set &&
               detail::usually(word.atomic_route == DIRECT, word.window == to.window, word.offset % 16 == 0,
                               word.offset + 8 == to.offset);
    }

    template <class T>
    HALYARD_INLINE Status store_direct(const Remote &to, T value, const Signal &signal, const Options &options) const {
        char *place = to.base + to.offset;
        if (sizeof(T) == 8 && are_a_pair(signal, to, options)) {
            detail::publish(reinterpret_cast<halyard_device_slot *>(place - 8), signal.value, detail::to_bits(value));
            return conclude({}, options, Scope::Thread);
        }
        store_relaxed(reinterpret_cast<T *>(place), value, Scope::System);
        return conclude(signal, options, Scope::Thread);
    }

    template <bool Blocks>
    HALYARD_INLINE Status put_as(const Remote &to, const Local &from, u64 bytes, const Signal &signal,
                                 const Options &options) const {
        const bool direct = detail::usually(detail::fits(to.offset, bytes, to.size, is_usable() && is_direct(to.route)),
                                            from.holds(bytes), admits(to.rank, signal), admits(options));
        if (detail::usually(direct, bytes == 8, (to.offset | from.offset) % 8 == 0)) {
            const auto *word = reinterpret_cast<const detail::Word *>(from.pointer);
            return by_leader(options, [&] { return store_direct(to, u64(*word), signal, options); });
        }
        if (direct) return copy_direct(to.base + to.offset, from.pointer, bytes, signal, options);
        if (!admits(to, bytes)) return refuse(to, bytes);
        if (!from.holds(bytes)) return refuse(from, bytes);
        if (Status status = check(to.rank, signal, options); status != Status::Ok) return status;
        return by_leader(options, [&] {
            return queued([&](auto queue) {
                const Status status = queue.put(to, from, bytes, signal, options);
                return Blocks && status == Status::Ok ? queue.await_source() : status;
            });
        });
    }

    template <bool Blocks>
    HALYARD_INLINE Status get_as(const Local &into, const Remote &from, u64 bytes, const Options &options) const {
        if (!admits(from, bytes)) return refuse(from, bytes);
        if (!into.holds(bytes)) return refuse(into, bytes);
        if (Status status = check(from.rank, {}, options); status != Status::Ok) return status;
        if (is_direct(from.route)) return copy_direct(into.pointer, from.base + from.offset, bytes, {}, options);
        return by_leader(options, [&] {
            return queued([&](auto queue) {
                const Status status = queue.get(into, from, bytes, options);
                return Blocks && status == Status::Ok ? queue.await_effect(from.rank) : status;
            });
        });
    }

    template <class T>
    HALYARD_INLINE Status atomic_into(const Local *result, Atomic operation, const Remote &word, T value,
                                      T expected, const Options &options) const {
        if (!admits_atomic<T>(operation, word)) return refuse(word, sizeof(T));
        if (Status status = check(word.rank, {}, options); status != Status::Ok) return status;
        return by_leader(options, [&] {
            if (is_direct(word.atomic_route)) {
                const T earlier = atomic_relaxed(operation, word.pointer<T>(), value, scope(), expected);
                if (result) store_relaxed(reinterpret_cast<T *>(result->pointer), earlier, Scope::Gpu);
                return conclude({}, options, Scope::Thread);
            }
            return queue_atomic(word, [&](auto &queue) {
                return queue.atomic(operation, word, sizeof(T), value, expected, result, options);
            });
        });
    }

    // An atomic takes its window's route even to a direct rank. It must then neither pass earlier
    // stores to that rank, nor be passed by later ones.
    template <class Post> HALYARD_INLINE Status queue_atomic(const Remote &word, Post post) const {
        leave_direct(word);
        return queued([&](auto queue) {
            const Status status = post(queue);
            return status == Status::Ok && word.route == DIRECT ? queue.await_effect(word.rank) : status;
        });
    }

    HALYARD_INLINE void leave_direct(const Remote &word) const {
        if (word.route == DIRECT) device::fence(Scope::System);
    }

    // Follows a direct operation, whose writes are released at `given`, with its counter and signal.
    HALYARD_INLINE Status conclude(const Signal &signal, const Options &options, Scope given) const {
        if (options.counter != NO_COUNTER)
            add_release(&handle_.cells[handle_.signals + options.counter].direct, 1, Scope::Gpu);
        if (signal.kind == Signal::None) return Status::Ok;
        if (signal.word.atomic_route != DIRECT)
            return queue_atomic(signal.word, [&](auto &queue) { return queue.signal(signal, {}); });

        u64 *word = reinterpret_cast<u64 *>(signal.word.base + signal.word.offset), value = signal.value;
        const bool adds = signal.kind == Signal::Add;
        if (!adds && signal.is_indexed() && handle_.queued_route)
            value -= load_relaxed(&reinterpret_cast<Cell *>(word)->queued, scope());
        if (given >= scope()) atomic_relaxed(adds ? Atomic::Add : Atomic::Set, word, value, scope());
        else if (adds) add_release(word, value, scope());
        else store_release(word, value, scope());
        return Status::Ok;
    }

    // Borrows a word of window 0 for the result of `post`, and waits for it.
    template <class T, class Post> HALYARD_INLINE Status fetch(int rank, T &value, Post post) const {
        halyard_device_queue *own = handle_.queues + index_;
        auto *slot = own->fetches;
        const Status found = watch().until({}, [&] {
            slot = own->fetches + atomic_relaxed(Atomic::Add, &own->next_fetch, 1, Scope::Gpu) % HALYARD_DEVICE_FETCHES;
            return atomic_relaxed(Atomic::Swap, &slot->taken, 1, Scope::Gpu) == 0;
        });
        if (found != Status::Ok) return watch().fail(found, HALYARD_DEVICE_ROOM, rank, 0, 0, 0, 0);

        char *pointer = reinterpret_cast<char *>(&slot->value);
        const Local result = {pointer, u64(pointer - reinterpret_cast<char *>(handle_.cells)), ~0ul, 0};
        const Status status = queued([&](auto queue) {
            const Status posted = post(queue, result);
            return posted == Status::Ok ? queue.await_effect(rank) : posted;
        });
        // A result may still come after these two, so the word stays taken.
        if (status == Status::TimedOut || status == Status::Aborted) return status;
        if (status == Status::Ok) value = load_relaxed(reinterpret_cast<T *>(pointer), Scope::System);
        store_release(&slot->taken, 0, Scope::Gpu);
        return status;
    }

    HALYARD_INLINE Status quiet_range(u32 first, u32 count) const {
        if (!is_usable()) return refuse();
        enter({Scope::Thread, scope()});
        Status status = Status::Ok;
        const auto quiet = [](auto queue) { return queue.quiet(); };
        HALYARD_ROLLED for (u32 i = group_.rank(); has_queue() && i < count; i += group_.size())
            status = worse(status, detail::with_queue<Routes>(handle_, first + i, quiet));
        return agree(status);
    }

    HALYARD_INLINE Remote cell_at(int rank, u32 index, u32 limit) const {
        const Window cells = {handle_.cells, limit * sizeof(Cell), handle_.peers, 0, DIRECT};
        return at(cells, rank, index * sizeof(Cell));
    }

    template <class Call> HALYARD_INLINE Status on_cell(u32 subject, u32 index, Call call) const {
        const bool counts = subject == HALYARD_DEVICE_COUNTER;
        const u32 limit = counts ? handle_.counters : handle_.signals;
        if (!is_usable() || index >= limit) return refuse(subject, handle_.rank, 0, index, 0, limit);
        return by_leader({}, [&] {
            const Status status = counts ? collect(index) : Status::Ok;
            return status == Status::Ok ? call(handle_.cells + (counts ? handle_.signals : 0) + index) : status;
        });
    }

    HALYARD_INLINE Status read_cell(u32 subject, u32 index, u64 &value) const {
        u64 found = 0;
        const Status status =
            on_cell(subject, index, [&](Cell *cell) { return found = detail::sum_of(cell, scope()), acquire(); });
        value = group_.broadcast(found);
        return status;
    }

    // The queued word is its route's to write, so this cancels it instead.
    HALYARD_INLINE Status reset_cell(u32 subject, u32 index) const {
        return on_cell(subject, index, [&](Cell *cell) {
            store_relaxed(&cell->direct, -load_relaxed(&cell->queued, scope()), scope());
            store_relaxed(&cell->shadow, 0, Scope::Gpu);
            return device::fence(scope()), Status::Ok;
        });
    }

    static HALYARD_INLINE u64 read(const Local &word) {
        return load_acquire(reinterpret_cast<const u64 *>(word.pointer), Scope::System);
    }

    HALYARD_INLINE Status await(u32 subject, u32 index, const Cell *cell, u64 expected, const Wait &wait) const {
        return await(subject, 0, index, expected, wait, [&] { return detail::sum_of(cell, scope()); });
    }

    template <class Read>
    HALYARD_INLINE Status await(u32 subject, u32 window, u64 index, u64 expected, const Wait &wait, Read read) const {
        u64 seen = 0;
        const Status status = wait.from < ANY_RANK || wait.from >= handle_.ranks
                                  ? Status::Invalid
                                  : watch().until(wait, [&] { return has_reached(seen = read(), expected); });
        return status == Status::Ok ? acquire() : watch().fail(status, subject, wait.from, window, index, expected, seen);
    }

    Handle handle_;
    u32 index_;
    Group group_;
};

} // namespace halyard::device
