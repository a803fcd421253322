// The threads that make a call together, and the copy that they share.
//
// Any type with the members of `Thread` can serve as a group.
#pragma once

#include "memory.cuh"

namespace halyard::device {

struct Thread {
    HALYARD_INLINE u32 rank() const { return 0; }
    HALYARD_INLINE u32 size() const { return 1; }
    HALYARD_INLINE void sync() const {}
    // Synchronises, and gives all the greatest of their values, which are less than 8.
    HALYARD_INLINE u32 greatest(u32 value) const { return value; }
    // Gives all the value of rank 0.
    HALYARD_INLINE u64 broadcast(u64 value) const { return value; }
};

#ifdef __CUDACC__

// All 32 threads of a warp.
struct Warp {
    HALYARD_INLINE u32 rank() const {
        u32 lane;
        asm("mov.u32 %0, %%laneid;" : "=r"(lane));
        return lane;
    }
    HALYARD_INLINE u32 size() const { return 32; }
    HALYARD_INLINE void sync() const { __syncwarp(); }
    HALYARD_INLINE u32 greatest(u32 value) const { return sync(), __reduce_max_sync(~0u, value); }
    HALYARD_INLINE u64 broadcast(u64 value) const { return __shfl_sync(~0u, value, 0); }
};

// All threads of a block.
struct Block {
    HALYARD_INLINE u32 rank() const {
        return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    }
    HALYARD_INLINE u32 size() const { return blockDim.x * blockDim.y * blockDim.z; }
    HALYARD_INLINE void sync() const { __syncthreads(); }
    HALYARD_INLINE u32 greatest(u32 value) const {
        u32 found = 0;
        while (__syncthreads_or(value > found)) found++;
        return found;
    }
    HALYARD_INLINE u64 broadcast(u64 value) const {
        __shared__ u64 shared;
        if (rank() == 0) shared = value;
        sync();
        value = shared;
        sync();
        return value;
    }
};

#endif

namespace detail {

// Adds `count` to `counter` and returns its earlier value. The threads of a warp that do the same
// at the same time share one atomic, and get adjacent ranges. `count` is less than the counter's
// alignment of 64.
HALYARD_INLINE u64 take_together(u64 *counter, u32 count) {
#ifdef __CUDACC__
    u32 alike = __activemask(), lane = Warp().rank();
    if (alike == 1u << lane) return atomic_relaxed(Atomic::Add, counter, count, Scope::Gpu);
    alike = __match_any_sync(alike, reinterpret_cast<u64>(counter) | count);
    u32 before = __popc(alike & ((1u << lane) - 1));
    u64 first = 0;
    if (before == 0) first = atomic_relaxed(Atomic::Add, counter, count * __popc(alike), Scope::Gpu);
    return __shfl_sync(alike, first, __ffs(alike) - 1) + before * count;
#else
    return atomic_relaxed(Atomic::Add, counter, count, Scope::Gpu);
#endif
}

#ifdef __CUDACC__
using Word = u64;
using Vector = uint4;
#else
typedef u64 __attribute__((may_alias)) Word;
struct __attribute__((aligned(16), may_alias)) Vector { u64 low, high; };
#endif

// `to` and `from` are equally far from a multiple of the unit.
template <class Unit, class Group>
HALYARD_INLINE void copy_as(Group group, char *to, const char *from, u64 bytes) {
    constexpr u32 IN_FLIGHT = 4;
    const u32 step = group.size();
    u64 head = -reinterpret_cast<u64>(to) % sizeof(Unit);
    if (head > bytes) head = bytes;
    const u64 units = (bytes - head) / sizeof(Unit);
    Unit *into = reinterpret_cast<Unit *>(to + head);
    const Unit *source = reinterpret_cast<const Unit *>(from + head);

    u64 at = group.rank();
    for (; at + (IN_FLIGHT - 1) * step < units; at += IN_FLIGHT * step) {
        Unit held[IN_FLIGHT];
        for (u32 i = 0; i < IN_FLIGHT; i++) held[i] = source[at + i * step];
        for (u32 i = 0; i < IN_FLIGHT; i++) into[at + i * step] = held[i];
    }
    HALYARD_ROLLED for (; at < units; at += step) into[at] = source[at];

    const u32 edges = bytes - units * sizeof(Unit);
    HALYARD_ROLLED for (u32 edge = group.rank(); edge < edges; edge += step) {
        u64 byte = edge < head ? edge : edge + units * sizeof(Unit);
        to[byte] = from[byte];
    }
}

} // namespace detail

// Copies between ranges that do not overlap, in the widest accesses that their alignment allows.
// It does not synchronise the group.
template <class Group> HALYARD_INLINE void copy(Group group, void *to, const void *from, u64 bytes) {
    char *into = static_cast<char *>(to);
    const char *source = static_cast<const char *>(from);
    const u64 skew = reinterpret_cast<u64>(to) ^ reinterpret_cast<u64>(from);
    if (bytes <= 32 && detail::usually((reinterpret_cast<u64>(to) | skew | bytes) % 8 == 0)) {
        for (u32 at = group.rank(); at < bytes / 8; at += group.size())
            static_cast<detail::Word *>(to)[at] = static_cast<const detail::Word *>(from)[at];
    } else if (skew % 16 == 0) detail::copy_as<detail::Vector>(group, into, source, bytes);
#ifdef __CUDACC__
    else if (skew % 4 == 0) detail::copy_as<u32>(group, into, source, bytes);
#endif
    else detail::copy_as<char>(group, into, source, bytes);
}

} // namespace halyard::device
