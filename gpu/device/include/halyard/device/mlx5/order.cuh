// What spans several of a rank's queues: quiet, fence, counters, and the consistency step.
#pragma once

#include "send.cuh"

namespace halyard::device::detail::mlx5 {

// Waits for each queue with work among the `count` from `first`, which are a context's. Or it only
// `Fences` each, so that later requests there start after its reads and atomics.
template <bool Fences> HALYARD_INLINE Trouble visit_busy(SendQueue *first, State *state, u32 count) {
    Trouble found = 0;
    HALYARD_ROLLED for (u32 index = 0; index < count; index++) {
        const u64 bits = load_acquire(constant(&first->busy) + index / 64, Scope::Gpu) >> index % 64;
        index = bits ? index + lowest_bit(bits) : index | 63;
        if (!bits) continue;
        SendQueue *queue = first + index;
        const u64 turn = load_relaxed(&queue->turn, Scope::Gpu);
        u64 mark = mark_of(turn);
        // A queue stays listed through the quiet that drains it, which is then the quicker.
        if (load_acquire(&queue->completed, Scope::Gpu) >= mark) {
            unlist(queue, turn);
        } else if (const Trouble trouble = Fences ? post_local(queue, state, mark, [] { return nop(FENCED); })
                                                  : await_mark(queue, state, mark)) {
            if (status_of(found = trouble) <= Status::Aborted) break;
        }
    }
    return found;
}

// Waits until what the other lanes carry to a rank has landed. `queue` is the first lane's to it.
HALYARD_INLINE Trouble await_other_lanes(SendQueue *queue, State *state, u32 stride, u32 own) {
    const u32 lanes = queue->shape.exclusive + queue->shape.shared;
    HALYARD_ROLLED for (u32 lane = 0; lane < lanes; lane++, queue += stride) {
        const u64 mark = mark_of(load_relaxed(&queue->turn, Scope::Gpu));
        if (lane != own && load_relaxed(&queue->completed, Scope::Gpu) < mark)
            if (const Trouble trouble = await_mark(queue, state, mark)) return trouble;
    }
    return 0;
}

// Some GPUs show a NIC's writes out of order, until that NIC has read from them.
// `queue` and `own` are those of the first NIC.
HALYARD_INLINE Trouble dump_through(SendQueue *queue, State *state, u32 stride, const Port *own) {
    HALYARD_ROLLED for (u32 nics = queue->shape.nics; nics; nics--, queue += stride, own++) {
        u64 mark;
        Trouble trouble = post_local(queue, state, mark, [&] { return dump({own->scratch.address, own->scratch.local, false, true}); });
        if (trouble || (trouble = await_mark(queue, state, mark))) return trouble;
    }
    return 0;
}

// A NIC has no way to count locally. So an operation leaves a tally with its counter, and whoever
// reads the counter first adds the tallies whose operations are complete.
constexpr u32 MARK_BITS = 48;

HALYARD_INLINE u64 tally_of(u32 index, u64 mark) { return u64(index + 1) << MARK_BITS | (mark & ((1ul << MARK_BITS) - 1)); }

HALYARD_INLINE Trouble collect_tallies(SendQueue *queues, State *state, u64 *tallies, u64 *counter) {
    u32 taken = 0;
    // The top of a tally is never zero.
    HALYARD_ROLLED for (u32 first = 0; first < TALLIES; first += 8)
        for (u32 i = first; i < first + 8; i++)
            taken |= u32(load_relaxed(reinterpret_cast<u32 *>(tallies + i) + 1, Scope::Gpu) != 0) << i;
    HALYARD_ROLLED for (; taken; taken &= taken - 1) {
        const u64 tally = load_relaxed(tallies + lowest_bit(taken), Scope::Gpu);
        if (tally == 0) continue;
        SendQueue *queue = queues + (tally >> MARK_BITS) - 1;
        if (long((poll(queue) - tally) << (64 - MARK_BITS)) < 0) {
            if (const Trouble failure = failure_of(queue, state)) return failure;
            ring_if_stalled(queue);
        } else if (atomic_relaxed(Atomic::CompareSwap, tallies + lowest_bit(taken), 0, Scope::Gpu, tally) == tally) {
            add_release(counter, 1, Scope::Gpu);
        }
    }
    return 0;
}

HALYARD_INLINE bool leave_tally(u64 *tallies, u64 tally) {
    HALYARD_ROLLED for (u32 i = 0; i < TALLIES; i++)
        if (atomic_relaxed(Atomic::CompareSwap, tallies + (tally + i) % TALLIES, tally, Scope::Gpu, 0) == 0) return true;
    return false;
}

} // namespace halyard::device::detail::mlx5
