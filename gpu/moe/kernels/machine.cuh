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
HALYARD_INLINE void sync_warp() { __syncwarp(); }
HALYARD_INLINE u32 from_first_lane(u32 value) { return __shfl_sync(~0u, value, 0); }
HALYARD_INLINE bool any_in_block(bool vote) { return __syncthreads_or(vote); }
HALYARD_INLINE u32 or_shared(u32 *word, u32 bits) { return atomicOr(word, bits); }
HALYARD_INLINE u32 add_shared(u32 *word, u32 value) { return atomicAdd(word, value); }
HALYARD_INLINE void pause() { __nanosleep(40); }
HALYARD_INLINE u32 ones(u32 bits) { return __popc(bits); }
HALYARD_INLINE u32 highest_bit(u32 bits) { return 0x80000000 >> __clz(bits); }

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

// The cache forgets a line that nobody will read again, and so need not write it to memory.
HALYARD_INLINE void discard_line(const void *line) {
    asm volatile("discard.global.L2 [%0], 128;" : : "l"(line) : "memory");
}


#else

#define MOE_SHARED static thread_local
#define MOE_UNROLLED

struct __attribute__((aligned(16))) Vector { u32 x, y, z, w; };
struct __attribute__((aligned(8))) HalfVector { u32 x, y; };
constexpr u32 LANES = 1;

inline u32 thread() { return 0; }
inline u32 threads() { return 1; }
inline u32 block() { return 0; }
inline u32 blocks() { return 1; }
inline void sync_block() {}
inline void sync_warp() {}
inline u32 from_first_lane(u32 value) { return value; }
inline bool any_in_block(bool vote) { return vote; }
inline u32 or_shared(u32 *word, u32 bits) { return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED); }
inline u32 add_shared(u32 *word, u32 value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
inline void pause() {}
inline u32 ones(u32 bits) { return __builtin_popcount(bits); }
inline u32 highest_bit(u32 bits) { return 0x80000000 >> __builtin_clz(bits); }
inline u32 sum_before(u32) { return 0; }
inline void await_predecessor() {}
inline void admit_successor() {}
template <class T> inline T load_once(const T *from) { return *from; }
template <class T> inline T load_fresh(const T *from) { return *from; }
template <class T> inline void store_streaming(T *to, T value) { *to = value; }
inline void discard_line(const void *) {}

#endif

HALYARD_INLINE u32 lane() { return thread() % LANES; }
HALYARD_INLINE u32 warp_in_block() { return thread() / LANES; }
HALYARD_INLINE u32 warps_in_block() { return threads() / LANES; }
// Neighbours are in different blocks, so a few jobs still spread over all SMs.
HALYARD_INLINE u32 warp() { return warp_in_block() * blocks() + block(); }
HALYARD_INLINE u32 warps() { return warps_in_block() * blocks(); }
HALYARD_INLINE u32 divide_up(u32 count, u32 by) { return (count + by - 1) / by; }
HALYARD_INLINE u32 least(u32 one, u32 other) { return one < other ? one : other; }

// Divides by one multiplication, while the product of the two numbers is below 2^31.
class Divisor {
  public:
    HALYARD_INLINE explicit Divisor(u32 by) : by_(by), inverse_(0x80000000 / by + 1) {}
    friend HALYARD_INLINE u32 operator/(u32 number, Divisor it) { return u64(2 * number) * it.inverse_ >> 32; }
    friend HALYARD_INLINE u32 operator%(u32 number, Divisor it) { return number - number / it * it.by_; }

  private:
    u32 by_, inverse_;
};

// A piece is as much of a row as a warp has in flight.
constexpr u32 PIECE_IN_FLIGHT = 7, PIECE_VECTORS = PIECE_IN_FLIGHT * LANES;

// A warp copies the piece that starts at `first`, of a row of `count` vectors.
HALYARD_INLINE void copy_piece(void *to, const void *from, u32 first, u32 count) {
    const u32 at = first + lane();
    Vector held[PIECE_IN_FLIGHT] = {};
    MOE_UNROLLED for (u32 i = 0; i < PIECE_IN_FLIGHT; i++)
        if (at + i * LANES < count) held[i] = load_fresh(static_cast<const Vector *>(from) + at + i * LANES);
    MOE_UNROLLED for (u32 i = 0; i < PIECE_IN_FLIGHT; i++)
        if (at + i * LANES < count) store_streaming(static_cast<Vector *>(to) + at + i * LANES, held[i]);
}

HALYARD_INLINE void copy_row(void *to, const void *from, u32 count) {
    HALYARD_ROLLED for (u32 first = 0; first < count; first += PIECE_VECTORS) copy_piece(to, from, first, count);
}

} // namespace halyard::moe
