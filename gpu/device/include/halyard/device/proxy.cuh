// The proxy route: commands go into a ring in host memory, and a host thread carries them out.
//
// A slot is one 16-byte store that bears its own lap mark, so there is neither fence nor doorbell.
// The proxy takes slots in the order of their reservation, and keeps that order to each rank.
#pragma once

#include "group.cuh"
#include "watch.cuh"

namespace halyard::device::detail {

class ProxyQueue {
  public:
    HALYARD_INLINE ProxyQueue(const Handle &handle, u32 context)
        : watch_{handle.state, handle.fault, context}, queue_(handle.queues + context),
          ring_(reinterpret_cast<halyard_device_ring *>(
              reinterpret_cast<char *>(handle.route_state) +
              context * (sizeof(halyard_device_ring) + handle.route_word * sizeof(Slot)))),
          slots_(handle.route_word) {}

    HALYARD_INLINE Status store(const Remote &to, u64 bits, u32 bytes, const Signal &signal,
                                const Options &options) {
        const u32 command = STORE_1 + (bytes > 1) + (bytes > 2) + (bytes > 4);
        return post(to.rank, 1, signal, options, [&](bool more) { write(command, more, to, bits); });
    }

    HALYARD_INLINE Status put(const Remote &to, const Local &from, u64 bytes, const Signal &signal,
                              const Options &options) {
        if (bytes <= INLINE_LIMIT && (bytes | to.offset | from.offset) % 8 == 0) {
            return post(to.rank, bytes / 8, signal, options, [&](bool more) {
                HALYARD_ROLLED for (u32 at = 0; at < bytes; at += 8) {
                    const u64 *word = reinterpret_cast<const u64 *>(from.pointer + at);
                    write(STORE_8, more || at + 8 < bytes, to + at, load_relaxed(word, Scope::Gpu));
                }
            });
        }
        lends_ = true;
        return transfer(PUT, to, from, bytes, signal, options);
    }

    HALYARD_INLINE Status get(const Local &into, const Remote &from, u64 bytes, const Options &options) {
        return transfer(GET, from, into, bytes, {}, options);
    }

    HALYARD_INLINE Status atomic(Atomic operation, const Remote &word, u32 bytes, u64 value,
                                 u64 expected, const Local *result, const Options &options) {
        return post(word.rank, 2, {}, options, [&](bool more) {
            write_atomic(operation, more, word, bytes, value, expected, result);
        });
    }

    HALYARD_INLINE Status signal(const Signal &signal, const Options &options) {
        return post(signal.word.rank, 0, signal, options, [](bool) {});
    }

    HALYARD_INLINE Status await_source() {
        return lends_ ? await(&Progress::released, next_, HALYARD_DEVICE_COMPLETION) : Status::Ok;
    }

    HALYARD_INLINE Status await_effect(int rank) {
        const Status status = await(&Progress::completed, next_, HALYARD_DEVICE_COMPLETION, rank);
        const u64 failure = load_relaxed(&queue_->seen.failure, Scope::Gpu);
        if (status != Status::Ok || failure == 0) return status;
        // The loss of another rank is no concern of this operation.
        if (Status(u32(failure)) != Status::PeerLost) return report(failure);
        return watch_.is_lost(rank) ? report(u64(rank) << 32 | u32(failure)) : Status::Ok;
    }

    // The proxy joins adjacent stores into one copy, but not across this.
    HALYARD_INLINE Status fence() {
        return post(0, 1, {}, {}, [&](bool) { write(FENCE, true, 0, 0, 0, 0); });
    }

    HALYARD_INLINE Status flush() { return await_all(&Progress::released); }

    HALYARD_INLINE Status quiet() {
        const Status status = await_all(&Progress::completed);
        const u64 failure = load_relaxed(&queue_->seen.failure, Scope::Gpu);
        return status == Status::Ok && failure ? report(failure) : status;
    }

  private:
    using Slot = halyard_device_slot;
    using Progress = halyard_device_progress;

    // PUT, GET and ATOMIC take a second slot, a DETAIL, which names their local memory.
    enum Command : u32 {
        STORE_1, STORE_2, STORE_4, STORE_8, PUT, GET, ATOMIC, DETAIL, SIGNAL_ADD, SIGNAL_SET, COUNT,
        FENCE
    };
    // An atomic's detail holds its operation and these in the place of a rank.
    static constexpr u32 WIDE = 8, FETCHES = 16;
    static constexpr u32 INLINE_LIMIT = 32;

    HALYARD_INLINE Status transfer(Command command, const Remote &remote, const Local &local,
                                   u64 bytes, const Signal &signal, const Options &options) {
        // A copy engine or the host is about to use memory that the group may have just written.
        if (options.given < Scope::System && options.required < Scope::System)
            device::fence(Scope::System);
        return post(remote.rank, 2, signal, options, [&](bool more) {
            write(command, more, remote, bytes);
            write(DETAIL, more, 0, local.window, local.offset, 0);
        });
    }

    // Writes an operation of `count` slots, its signal and its counter, with nothing between them.
    template <class Operation>
    HALYARD_INLINE Status post(int rank, u32 count, const Signal &signal, const Options &options,
                               Operation operation) {
        const bool signals = signal.kind != Signal::None, counts = options.counter != NO_COUNTER;
        count += (signals ? signal.is_indexed() ? 1 : 2 : 0) + counts;
        if (Status status = reserve(count, options.exclusive); status != Status::Ok) return status;

        const bool more = options.more || counts, adds = signal.kind == Signal::Add;
        operation(more || signals);
        if (signals && signal.is_indexed())
            write(adds ? SIGNAL_ADD : SIGNAL_SET, more, signal.word, signal.value);
        else if (signals)
            write_atomic(adds ? Atomic::Add : Atomic::Set, more, signal.word, 8, signal.value, 0, nullptr);
        if (counts) write(COUNT, options.more, rank, 0, options.counter, 0);
        return Status::Ok;
    }

    // Giving up here leaves a gap that the proxy never passes, so no signal outruns lost data.
    HALYARD_INLINE Status reserve(u32 count, bool exclusive) {
        // A stale count only understates the room, so the nearest cache may answer.
        const u64 consumed = load_relaxed(&queue_->seen.consumed, Scope::Block);
        if (exclusive) {
            next_ = load_relaxed(&queue_->reserved, Scope::Block);
            store_relaxed(&queue_->reserved, next_ + count, Scope::Block);
        } else {
            next_ = take_together(&queue_->reserved, count);
        }
        if (next_ + count <= consumed + slots_) return Status::Ok;
        return await(&Progress::consumed, next_ + count - slots_, HALYARD_DEVICE_ROOM);
    }

    HALYARD_INLINE void write(u32 command, bool more, u32 rank, u32 window, u64 offset, u64 value) {
        const u32 lap = (next_ & slots_) == 0;
        const u64 header = (lap | more << 1 | command << 2 | window << 6 | rank << 12) | offset << 28;
        publish(reinterpret_cast<Slot *>(ring_ + 1) + (u32(next_++) & (slots_ - 1)), header, value);
    }

    HALYARD_INLINE void write(u32 command, bool more, const Remote &at, u64 value) {
        write(command, more, at.rank, at.window, at.offset, value);
    }

    HALYARD_INLINE void write_atomic(Atomic operation, bool more, const Remote &word, u32 bytes,
                                     u64 value, u64 expected, const Local *result) {
        const u32 form = u32(operation) | (bytes == 8 ? WIDE : 0) | (result ? FETCHES : 0);
        write(ATOMIC, more, word, value);
        write(DETAIL, more, form, result ? result->window : 0, result ? result->offset : 0, expected);
    }

    HALYARD_INLINE Status await_all(u64 Progress::*mark) {
        return await(mark, load_relaxed(&queue_->reserved, Scope::Gpu), HALYARD_DEVICE_COMPLETION);
    }

    HALYARD_INLINE Status await(u64 Progress::*mark, u64 position, u32 subject, int rank = ANY_RANK) {
        u64 seen;
        const Status status = watch_.until({}, [&] {
            seen = load_acquire(&(queue_->seen.*mark), Scope::Gpu);
            if (seen < position) refresh(queue_, ring_);
            return seen >= position;
        });
        return status == Status::Ok ? status : watch_.fail(status, subject, rank, 0, 0, position, seen);
    }

    // Copies the proxy's progress into GPU memory. One thread at a time crosses the bus for all.
    static HALYARD_COLD void refresh(halyard_device_queue *queue, const halyard_device_ring *ring) {
        if (load_relaxed(&queue->polling, Scope::Gpu)) return;
        if (atomic_relaxed(Atomic::Swap, &queue->polling, 1, Scope::Gpu)) return;
        device::fence(Scope::Gpu);
        const Progress &host = ring->progress;
        const u64 consumed = load_relaxed(&host.consumed, Scope::System);
        const u64 released = load_relaxed(&host.released, Scope::System);
        const u64 completed = load_acquire(&host.completed, Scope::System);
        store_relaxed(&queue->seen.consumed, consumed, Scope::Gpu);
        store_relaxed(&queue->seen.released, released, Scope::Gpu);
        if (completed != load_relaxed(&queue->seen.completed, Scope::Gpu)) {
            // Whoever sees that an operation is complete must also see that it failed.
            store_relaxed(&queue->seen.failure, load_relaxed(&host.failure, Scope::System), Scope::Gpu);
            store_release(&queue->seen.completed, completed, Scope::Gpu);
        }
        store_release(&queue->polling, 0, Scope::Gpu);
    }

    HALYARD_INLINE Status report(u64 failure) const {
        return watch_.fail(Status(u32(failure)), HALYARD_DEVICE_COMPLETION, failure >> 32, 0, 0, 0, 0);
    }

    Watch watch_;
    halyard_device_queue *queue_;
    halyard_device_ring *ring_;
    u32 slots_;
    u64 next_ = 0;
    bool lends_ = false;
};

} // namespace halyard::device::detail
