// All that differs between a GPU and a CPU, where a grid is one block of one warp of one thread.
#pragma once

#include <halyard/device.cuh>

#ifndef __CUDACC__
#include <math.h>
#include <string.h>
#endif

namespace halyard::moe {

using namespace halyard::device;

template <class To, class From> HALYARD_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "a cast keeps the size");
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

#ifdef __CUDACC__

#define MOE_SHARED __shared__
#define MOE_UNROLLED _Pragma("unroll")

using Vector = uint4;
using HalfVector = uint2;
constexpr u32 LANES = 32;

HALYARD_INLINE u32 thread() { return threadIdx.x; }
HALYARD_INLINE u32 threads() { return blockDim.x; }
HALYARD_INLINE u32 block() { return blockIdx.x; }
HALYARD_INLINE u32 blocks() { return gridDim.x; }
HALYARD_INLINE void sync_block() { __syncthreads(); }
HALYARD_INLINE bool any_in_block(bool vote) { return __syncthreads_or(vote); }
HALYARD_INLINE u32 or_shared(u32 *word, u32 bits) { return atomicOr(word, bits); }
HALYARD_INLINE u32 ones(u32 bits) { return __popc(bits); }

// The sum of the values of the block's threads before this one.
HALYARD_INLINE u32 sum_before(u32 value) {
    __shared__ u32 of_warps[LANES];
    const u32 lane = thread() % LANES, warp = thread() / LANES;
    u32 sum = value;
    MOE_UNROLLED for (u32 step = 1; step < LANES; step *= 2) {
        const u32 earlier = __shfl_up_sync(~0u, sum, step);
        if (lane >= step) sum += earlier;
    }
    if (lane == LANES - 1) of_warps[warp] = sum;
    sync_block();
    return __reduce_add_sync(~0u, lane < warp ? of_warps[lane] : 0) + sum - value;
}

// From sm_90 on, a kernel starts before the one ahead of it ends. It touches no memory before this.
HALYARD_INLINE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// Lets the next kernel take its place on the SMs.
HALYARD_INLINE void admit_successor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
#endif
}

// For what is read once: the cache lets go of it first.
template <class T> HALYARD_INLINE T load_once(const T *from) { return __ldcs(from); }
// For what another rank wrote: the SM's own cache may hold an earlier round's.
template <class T> HALYARD_INLINE T load_fresh(const T *from) { return __ldcg(from); }
// For bulk that must not push out of the cache what is still to be read.
template <class T> HALYARD_INLINE void store_streaming(T *to, T value) {
    __stcs(to, value);
}

#else

#define MOE_SHARED
#define MOE_UNROLLED

struct __attribute__((aligned(16))) Vector { u32 x, y, z, w; };
struct __attribute__((aligned(8))) HalfVector { u32 x, y; };
constexpr u32 LANES = 1;

inline u32 thread() { return 0; }
inline u32 threads() { return 1; }
inline u32 block() { return 0; }
inline u32 blocks() { return 1; }
inline void sync_block() {}
inline bool any_in_block(bool vote) { return vote; }
inline u32 or_shared(u32 *word, u32 bits) { return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED); }
inline u32 ones(u32 bits) { return __builtin_popcount(bits); }
inline u32 sum_before(u32) { return 0; }
inline void await_predecessor() {}
inline void admit_successor() {}
template <class T> inline T load_once(const T *from) { return *from; }
template <class T> inline T load_fresh(const T *from) { return *from; }
template <class T> inline void store_streaming(T *to, T value) { *to = value; }

#endif

HALYARD_INLINE u32 lane() { return thread() % LANES; }
HALYARD_INLINE u32 warp() { return (block() * threads() + thread()) / LANES; }
HALYARD_INLINE u32 warps() { return blocks() * threads() / LANES; }
HALYARD_INLINE u32 least(u32 one, u32 other) { return one < other ? one : other; }

// The block's threads share out the numbers below `count`. Each has several loads in flight before it
// visits their results.
template <class Load, class Visit> HALYARD_INLINE void for_each_loaded(u32 count, Load load, Visit visit) {
    constexpr u32 IN_FLIGHT = 5;
    HALYARD_ROLLED for (u32 first = thread(); first < count; first += IN_FLIGHT * threads()) {
        decltype(load(0)) held[IN_FLIGHT];
        MOE_UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++) held[i] = load(least(first + i * threads(), count - 1));
        // One copy of the visit: code that runs once costs what it takes to fetch.
        HALYARD_ROLLED for (u32 i = 0, at = first; i < IN_FLIGHT && at < count; i++, at += threads()) {
            visit(at, held[0]);
            MOE_UNROLLED for (u32 next = 1; next < IN_FLIGHT; next++) held[next - 1] = held[next];
        }
    }
}

// A warp copies `count` vectors.
HALYARD_INLINE void copy_row(void *to, const void *from, u32 count) {
    constexpr u32 IN_FLIGHT = 7;
    HALYARD_ROLLED for (u32 first = lane(); first < count; first += IN_FLIGHT * LANES) {
        const Vector *source = static_cast<const Vector *>(from) + first;
        Vector held[IN_FLIGHT] = {}, *target = static_cast<Vector *>(to) + first;
        MOE_UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++)
            if (first + i * LANES < count) held[i] = load_fresh(source + i * LANES);
        MOE_UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++)
            if (first + i * LANES < count) store_streaming(target + i * LANES, held[i]);
    }
}

} // namespace halyard::moe
