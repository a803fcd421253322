// The one loop in which kernels wait, and the record that they leave when a call fails.
//
// A wait polls only GPU memory for reasons to give up: thousands of threads that poll host memory
// would starve the copies that they are waiting for.
#pragma once

#include "types.cuh"

namespace halyard::device::detail {

// Only a rank's first fault is kept: later ones mostly follow from it.
HALYARD_COLD void record(halyard_device_state *state, halyard_device_fault *fault, Status status,
                         u32 subject, int peer, u32 context, u32 window, u64 index, u64 expected,
                         u64 seen) {
    if (atomic_relaxed(Atomic::Swap, &state->faulted, 1, Scope::Gpu)) return;
    fault->subject = subject, fault->peer = peer, fault->context = context, fault->window = window;
    fault->index = index, fault->expected = expected, fault->seen = seen;
    store_release(&fault->status, u32(status), Scope::System);
}

struct Watch {
    halyard_device_state *state;
    halyard_device_fault *fault;
    u32 context;

    HALYARD_INLINE Status fail(Status status, u32 subject, int peer, u32 window, u64 index,
                               u64 expected, u64 seen) const {
        record(state, fault, status, subject, peer, context, window, index, expected, seen);
        return status;
    }

    HALYARD_INLINE bool is_lost(int rank) const {
        return load_acquire(reinterpret_cast<const u32 *>(state + 1) + rank, Scope::System);
    }

    template <class Ready> HALYARD_INLINE Status until(const Wait &wait, Ready ready) const {
        u64 start = 0;
        Status verdict = Status::Ok;
        // One more poll follows a verdict: a peer may have done its part just before it left.
        HALYARD_ROLLED for (u32 polls = 1; !ready(); polls++) {
            if (verdict != Status::Ok) return verdict;
            if (polls < BUSY_POLLS) continue;
            rest();
            if (polls % 16 == 0) verdict = judge(wait, start);
        }
        return Status::Ok;
    }

  private:
    HALYARD_INLINE Status judge(const Wait &wait, u64 &start) const {
        if (load_relaxed(&state->aborted, Scope::System)) return Status::Aborted;
        if (wait.from != ANY_RANK && is_lost(wait.from)) return Status::PeerLost;
        const u64 time = now();
        if (start == 0) start = time;
        const u64 limit =
            wait.timeout_ns ? wait.timeout_ns : load_relaxed(&state->timeout_ns, Scope::System);
        return time > start && time - start > limit ? Status::TimedOut : Status::Ok;
    }
};

} // namespace halyard::device::detail
