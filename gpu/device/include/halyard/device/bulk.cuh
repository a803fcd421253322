// Bulk copies between shared and global memory by the tensor memory accelerator, from sm_90 on.
//
// One thread starts a copy. Addresses and lengths are multiples of 16.
#pragma once

#include "memory.cuh"

#if defined __CUDACC__ && (!defined __CUDA_ARCH__ || __CUDA_ARCH__ >= 900)
#define HALYARD_HAS_BULK_COPY 1

namespace halyard::device {

namespace detail {
HALYARD_INLINE u32 in_shared(const void *pointer) { return __cvta_generic_to_shared(pointer); }
} // namespace detail

// Orders ordinary accesses with bulk copies. Each thread that wrote what a copy is to read calls
// it before the block synchronises.
HALYARD_INLINE void bulk_fence() { asm volatile("fence.proxy.async;" : : : "memory"); }

// Tracks one load at a time. It lives in shared memory.
class BulkLoad {
  public:
    // One thread calls this, and the block synchronises before any other use.
    HALYARD_INLINE void init() {
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" : : "r"(barrier()) : "memory");
        bulk_fence();
    }

    HALYARD_INLINE void start(void *to_shared, const void *from_global, u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1], %2, [%3];"
                     : : "r"(detail::in_shared(to_shared)), "l"(from_global), "r"(bytes), "r"(barrier())
                     : "memory");
    }

    // The same for bytes that are read once: the cache lets go of them first.
    HALYARD_INLINE void start_once(void *to_shared, const void *from_global, u32 bytes) {
        asm volatile("{.reg .b64 first; createpolicy.fractional.L2::evict_first.b64 first;"
                     "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1], %2, [%3], first;}"
                     : : "r"(detail::in_shared(to_shared)), "l"(from_global), "r"(bytes), "r"(barrier())
                     : "memory");
    }

    // Whether the latest load, the one after `earlier` others, has landed. Pass it to `wait_until`.
    HALYARD_INLINE bool has_landed(u32 earlier) const {
        u32 landed;
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"
                     " selp.u32 %0, 1, 0, p;}"
                     : "=r"(landed) : "r"(barrier()), "r"(earlier & 1) : "memory");
        return landed;
    }

  private:
    HALYARD_INLINE u32 barrier() const { return detail::in_shared(&barrier_); }
    u64 barrier_;
};

// `to_global` may be a direct peer's memory.
HALYARD_INLINE void bulk_store(void *to_global, const void *from_shared, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 "cp.async.bulk.commit_group;"
                 : : "l"(to_global), "r"(detail::in_shared(from_shared)), "r"(bytes) : "memory");
}

// Waits until all but this thread's latest `Pending` stores have read their sources.
template <int Pending = 0> HALYARD_INLINE void bulk_flush() {
    asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(Pending) : "memory");
}

// Waits until this thread's stores are written, so that a signal may follow them.
HALYARD_INLINE void bulk_quiet() {
    asm volatile("cp.async.bulk.wait_group 0;" : : : "memory");
    bulk_fence();
}

} // namespace halyard::device

#endif
