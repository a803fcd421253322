// What the mlx5 route does in one way on a GPU and in another on a CPU.
#pragma once

#include "../group.cuh"
#include "layout.cuh"

namespace halyard::device::detail::mlx5 {

#ifdef __CUDACC__

HALYARD_INLINE u32 big32(u32 value) { return __byte_perm(value, 0, 0x0123); }

// Reads what only the host writes.
template <class T> HALYARD_INLINE T constant(const T *from) {
    if constexpr (sizeof(T) == 16) {
        const uint4 words = __ldg(reinterpret_cast<const uint4 *>(from));
        T value;
        return memcpy(&value, &words, sizeof value), value;
    } else if constexpr (sizeof(T) == 8) {
        return from_bits<T>(__ldg(reinterpret_cast<const u64 *>(from)));
    } else {
        return __ldg(from);
    }
}

HALYARD_INLINE void store_segment(char *to, Segment segment) {
    asm volatile("st.global.v2.u64 [%0], {%1, %2};" : : "l"(to), "l"(segment.low), "l"(segment.high) : "memory");
}

// Orders a request before its record, and that before the doorbell, as the NIC sees them.
// One that only releases leaves the nearest cache full, and the next post finds its keys there.
HALYARD_INLINE void fence_for_nic(bool in_host) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 13
    if (in_host) fence(Scope::System);
    else asm volatile("fence.release.gpu;" : : : "memory");
#else
    fence(in_host ? Scope::System : Scope::Gpu);
#endif
}

HALYARD_INLINE void ring(u64 *doorbell, u64 value) { store_relaxed(doorbell, value, Scope::System); }

HALYARD_INLINE u32 lowest_bit(u64 bits) { return __ffsll(bits) - 1; }

// The number of the caller's block, SM or warp.
HALYARD_INLINE u32 poster(u32 mapping) {
    u32 sm;
    asm("mov.u32 %0, %%smid;" : "=r"(sm));
    const u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    if (mapping == Shape::BY_WARP) return block * ((Block().size() + 31) / 32) + Block().rank() / 32;
    return mapping == Shape::BY_SM ? sm : block;
}

// The threads of a warp that are here together with the same key.
class Mates {
  public:
    HALYARD_INLINE explicit Mates(u64 key) : mask_(__activemask()) {
        if (size() > 1) mask_ = __match_any_sync(mask_, key);
    }
    HALYARD_INLINE u32 size() const { return __popc(mask_); }
    HALYARD_INLINE u32 place() const { return __popc(mask_ & ((1u << Warp().rank()) - 1)); }
    HALYARD_INLINE void sync() const { __syncwarp(mask_); }
    HALYARD_INLINE bool all(bool holds) const { return __all_sync(mask_, holds); }
    template <class T> HALYARD_INLINE T first(T value) const { return __shfl_sync(mask_, value, __ffs(mask_) - 1); }

  private:
    u32 mask_;
};

#else

inline u32 big32(u32 value) { return __builtin_bswap32(value); }
template <class T> inline T constant(const T *from) { return *from; }
inline void store_segment(char *to, Segment segment) { __builtin_memcpy(to, &segment, sizeof segment); }

inline void fence_for_nic(bool) {
#ifdef __aarch64__
    asm volatile("dsb sy" : : : "memory");
#else
    asm volatile("sfence" : : : "memory");
#endif
}

// The fence pushes the store out of a write-combining buffer.
inline void ring(u64 *doorbell, u64 value) { store_relaxed(doorbell, value, Scope::System), fence_for_nic(true); }

inline u32 lowest_bit(u64 bits) { return __builtin_ctzl(bits); }

// Each thread stands for a block.
inline u32 poster(u32) {
    static u32 threads;
    static thread_local const u32 own = atomic_relaxed(Atomic::Add, &threads, 1, Scope::System);
    return own;
}

struct Mates {
    explicit Mates(u64) {}
    u32 size() const { return 1; }
    u32 place() const { return 0; }
    void sync() const {}
    bool all(bool holds) const { return holds; }
    template <class T> T first(T value) const { return value; }
};

#endif

// Keeps the compiler from hoisting all that follows from `word` out of the caller's loops, where it
// would fill a dozen registers.
HALYARD_INLINE u64 afresh(u64 word) {
#ifdef __CUDACC__
    asm volatile("" : "+l"(word));
#endif
    return word;
}

HALYARD_INLINE u64 pair(u32 low, u32 high) { return low | u64(high) << 32; }
HALYARD_INLINE u64 big64(u64 value) { return pair(big32(value >> 32), big32(value)); }
template <class T> HALYARD_INLINE T least(T one, T other) { return one < other ? one : other; }

} // namespace halyard::device::detail::mlx5
