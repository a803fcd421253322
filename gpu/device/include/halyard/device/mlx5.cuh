// The mlx5 route: kernels write a ConnectX's work requests, ring its doorbell and read its
// completions. queues.cuh says what each call means.
#pragma once

#include "mlx5/steps.cuh"

namespace halyard::device::detail::mlx5 {

// Inlined steps are the fastest and take the fewest registers. Otherwise a kernel holds each step
// once and not at each use, and compiles many times faster.
template <bool Inlines> class Queue {
  public:
    HALYARD_INLINE Queue(const Handle &handle, u32 context)
        : fleet_(Fleet::of(handle, context)), counters_(handle.cells + handle.signals) {}

    HALYARD_INLINE Status store(const Remote &to, u64 bits, u32 bytes, const Signal &signal, const Options &options) {
        const bool signals = signal.kind != Signal::None;
        const Lane lane = fleet_.own_lane();
        const Way way = {signals ? lane.for_atomics() : lane, to.rank, options.more};
        Trouble trouble = signals ? clear(way) : 0;
        if (!trouble && signals) trouble = start<Store<true>>(way, spot(to), bits, bytes, note(signal));
        else if (!trouble) trouble = start<Store<false>>(way, spot(to), bits, bytes, Note{});
        return conclude(trouble, options);
    }

    HALYARD_INLINE Status put(const Remote &to, const Local &from, u64 bytes, const Signal &signal, const Options &options) {
        if (bytes == 8 && (to.offset | from.offset) % 8 == 0)
            return store(to, load_relaxed(reinterpret_cast<const u64 *>(from.pointer), Scope::Gpu), 8, signal, options);
        return conclude(transfer(WRITE, to, from, bytes, signal, options.more), options);
    }

    HALYARD_INLINE Status get(const Local &into, const Remote &from, u64 bytes, const Options &options) {
        fetches_ = true;
        return conclude(transfer(READ, from, into, bytes, {}, options.more), options);
    }

    HALYARD_INLINE Status atomic(Atomic operation, const Remote &word, u32 bytes, u64 value, u64 expected,
                                 const Local *result, const Options &options) {
        lends_ = fetches_ = result;
        const Way way = {fleet_.own_lane().for_atomics(), word.rank, options.more};
        Trouble trouble = start<Update>(way, operation, spot(word), bytes, value, expected,
                                        result ? spot(*result) : Spot{0, Update::NO_RESULT});
        if (!trouble && result && (bytes == 4 || fleet_.has(Shape::BIG_ENDIAN_FETCHES)))
            trouble = turn_around(result->pointer, bytes);
        return conclude(trouble, options);
    }

    HALYARD_INLINE Status signal(const Signal &signal, const Options &options) {
        const Way way = {fleet_.own_lane().for_atomics(), signal.word.rank, options.more};
        const Trouble trouble = clear(way);
        return conclude(trouble ? trouble : start<Notify>(way, note(signal)), options);
    }

    HALYARD_INLINE Status await_source() const { return told(lends_ ? await() : 0); }

    HALYARD_INLINE Status await_effect(int) const { return told(complete()); }

    // One queue keeps writes in order by itself, but lets them pass reads and atomics.
    HALYARD_INLINE Status fence() const { return told(fleet_.lanes() == 1 ? visit<true>() : visit<false>()); }

    HALYARD_INLINE Status flush() const { return told(visit<false>()); }

    HALYARD_INLINE Status quiet() const {
        const Trouble trouble = visit<false>();
        return told(trouble ? trouble : dump_all());
    }

    // Having seen one write of a NIC, the caller now sees all its earlier ones.
    HALYARD_INLINE Status acquire() const { return told(dump_all()); }

    // Adds to a counter what has completed.
    HALYARD_INLINE Status collect(u32 counter) const { return told(collect_from(counter)); }

  private:
    template <class Step, class... Arguments> static HALYARD_INLINE auto run(Arguments... arguments) {
        if constexpr (Inlines) return Step::run(arguments...);
        else return call<Step>(arguments...);
    }

    template <class Step, class... Arguments> HALYARD_INLINE Trouble start(Way way, Arguments... arguments) {
        const Sent sent = run<Step>(fleet_, way, arguments...);
        return latest_ = way, mark_ = sent.mark, sent.trouble;
    }

    template <class At> static HALYARD_INLINE Spot spot(const At &at) { return {at.offset, at.window}; }
    static HALYARD_INLINE Note note(const Signal &signal) { return {signal.word.offset, signal.value, signal.word.window, signal.kind}; }

    HALYARD_INLINE State *state() const { return fleet_.watch.state; }
    HALYARD_INLINE Status told(Trouble trouble) const { return report(fleet_.watch, trouble); }
    HALYARD_INLINE SendQueue *latest_queue() const { return fleet_.queue(latest_.lane.index, latest_.rank); }
    HALYARD_INLINE u64 *tallies(u32 counter) const { return constant(&fleet_.root->tallies) + counter * TALLIES; }
    HALYARD_INLINE Trouble await() const { return run<Plain<await_mark>>(latest_queue(), state(), mark_); }

    HALYARD_INLINE Trouble collect_from(u32 counter) const {
        return run<Plain<collect_tallies>>(fleet_.queues(), state(), tallies(counter), &counters_[counter].direct);
    }

    template <bool Fences> HALYARD_INLINE Trouble visit() const {
        return run<Plain<visit_busy<Fences>>>(fleet_.queue(0, 0), state(), fleet_.lanes() * fleet_.lane_length());
    }

    HALYARD_INLINE Trouble dump_all() const {
        if (!fleet_.has(Shape::DUMPS)) return 0;
        return run<Plain<dump_through>>(fleet_.queue(0, fleet_.rank), state(), fleet_.lane_length(), fleet_.port(fleet_.rank, 0));
    }

    HALYARD_INLINE Trouble complete() const {
        const Trouble trouble = await();
        return trouble || !fetches_ ? trouble : dump_all();
    }

    // A signal follows what is in its own lane, and waits for what is in the others.
    HALYARD_INLINE Trouble clear(const Way &way) const {
        if (fleet_.lanes() == 1) return 0;
        return run<Plain<await_other_lanes>>(fleet_.queue(0, way.rank), state(), fleet_.lane_length(), way.lane.index);
    }

    // A request ends where either of its windows has the end of a chunk. The signal goes with the
    // last one, or behind a NOP on the first NIC if the data took another.
    HALYARD_INLINE Trouble transfer(u32 opcode, const Remote &at, const Local &own, u64 bytes, const Signal &signal, bool more) {
        const bool signals = signal.kind != Signal::None;
        Spot remote = spot(at), local = spot(own);
        lends_ = true;
        HALYARD_ROLLED for (Lane lane = fleet_.own_lane();;) {
            const u32 piece = least<u64>(bytes, least(fleet_.chunk_left(remote.offset), fleet_.chunk_left(local.offset)));
            const bool is_last = piece == bytes && !(signals && lane.nic);
            const Way way = {lane, at.rank, more || !is_last};
            Note last = note(signal);
            if (!is_last) last.kind = Signal::None;
            Trouble trouble = signals && is_last ? clear(way) : 0;
            if (!trouble && signals) trouble = start<Copy<true>>(way, opcode, remote, local, piece, last);
            else if (!trouble) trouble = start<Copy<false>>(way, opcode, remote, local, piece, Note{});
            if (trouble || is_last) return trouble;
            remote.offset += piece, local.offset += piece;
            if ((bytes -= piece) == 0) lane = lane.for_atomics();
        }
    }

    HALYARD_INLINE Status conclude(Trouble trouble, const Options &options) const {
        if (trouble || options.counter == NO_COUNTER) return told(trouble);
        if (lends_) {
            if (leave_tally(tallies(options.counter), tally_of(latest_queue() - fleet_.queues(), mark_))) return Status::Ok;
            // The counter has all the tallies that it can hold, so this operation is waited for.
            trouble = await();
            if (!trouble) trouble = collect_from(options.counter);
        }
        if (!trouble) add_release(&counters_[options.counter].direct, 1, Scope::Gpu);
        return told(trouble);
    }

    // Nobody else would be there to do it, so the caller waits for a big-endian result.
    HALYARD_INLINE Trouble turn_around(char *result, u32 bytes) {
        if (const Trouble trouble = complete()) return trouble;
        u32 *narrow = reinterpret_cast<u32 *>(result);
        u64 *wide = reinterpret_cast<u64 *>(result);
        if (bytes == 4) store_relaxed(narrow, big32(load_relaxed(narrow, Scope::System)), Scope::System);
        else store_relaxed(wide, big64(load_relaxed(wide, Scope::System)), Scope::System);
        // The word may be the target of the NIC's next write.
        device::fence(Scope::Gpu);
        lends_ = fetches_ = false;
        return 0;
    }

    Fleet fleet_;
    halyard_device_cell *counters_;
    // Of the latest operation.
    Way latest_ = {};
    u64 mark_ = 0;
    bool lends_ = false, fetches_ = false;
};

} // namespace halyard::device::detail::mlx5
