// Loads, stores, atomics and fences by scope, on global or mapped host memory.
//
// This file and group.cuh hold all that differs between a GPU and a CPU, so the protocol above
// them builds for both. A scope that is a constant costs no branch.
#pragma once

#include "layout.h"

#ifdef __CUDACC__
#define HALYARD_INLINE __device__ __forceinline__
#define HALYARD_COLD __device__ __noinline__ inline
#define HALYARD_ROLLED _Pragma("unroll 1")
#define HALYARD_HIDE(word) asm("" : "+l"(word))
#else
#include <sched.h>
#include <time.h>
#define HALYARD_INLINE inline
#define HALYARD_COLD __attribute__((cold)) inline
#define HALYARD_ROLLED
#define HALYARD_HIDE(word) (void)word
#endif

namespace halyard::device {

using u32 = halyard_u32;
using u64 = halyard_u64;

// The threads with which an access is ordered.
enum class Scope : u32 { Thread, Block, Gpu, System };

// Set is a Swap whose result nobody wants.
enum class Atomic : u32 { Add, And, Or, Xor, Swap, CompareSwap, Set = Swap };

namespace detail {

template <class T> struct Identity { using Type = T; };
// Keeps an argument out of template deduction, so that a literal can stand for any width.
template <class T> using Same = typename Identity<T>::Type;

// Whether all hold, as they usually do. It is one branch, where each costs a lone thread tens of cycles.
template <class... Bool> HALYARD_INLINE bool usually(Bool... conditions) {
    return __builtin_expect((u32(conditions) & ...), 1);
}

template <class T> HALYARD_INLINE u64 to_bits(T value) {
    static_assert(sizeof(T) <= 8 && (sizeof(T) & (sizeof(T) - 1)) == 0, "1, 2, 4 or 8 bytes");
    u64 bits = 0;
#ifdef __CUDACC__
    memcpy(&bits, &value, sizeof value);
#else
    __builtin_memcpy(&bits, &value, sizeof value);
#endif
    return bits;
}

template <class T> HALYARD_INLINE T from_bits(u64 bits) {
    T value;
#ifdef __CUDACC__
    memcpy(&value, &bits, sizeof value);
#else
    __builtin_memcpy(&value, &bits, sizeof value);
#endif
    return value;
}

} // namespace detail

#ifdef __CUDACC__

#define HALYARD_SCOPED(before, after, ...)                                                         \
    do {                                                                                           \
        if (scope == Scope::System) asm volatile(before ".sys" after __VA_ARGS__);                 \
        else if (scope == Scope::Gpu) asm volatile(before ".gpu" after __VA_ARGS__);               \
        else asm volatile(before ".cta" after __VA_ARGS__);                                        \
    } while (0)

#define HALYARD_SIZED(before, after, ...)                                                          \
    do {                                                                                           \
        if constexpr (sizeof(T) == 8) HALYARD_SCOPED(before, ".global.u64" after, __VA_ARGS__);    \
        if constexpr (sizeof(T) == 4) HALYARD_SCOPED(before, ".global.u32" after, __VA_ARGS__);    \
        if constexpr (sizeof(T) == 2) HALYARD_SCOPED(before, ".global.u16" after, __VA_ARGS__);    \
        if constexpr (sizeof(T) == 1) HALYARD_SCOPED(before, ".global.u8" after, __VA_ARGS__);     \
    } while (0)

// Orders the caller's earlier accesses before its later ones, for all threads in `scope`.
HALYARD_INLINE void fence(Scope scope) {
    if (scope != Scope::Thread) HALYARD_SCOPED("fence.acq_rel", ";", : : : "memory");
}

template <class T> HALYARD_INLINE T load_relaxed(const T *from, Scope scope) {
    u64 bits;
    HALYARD_SIZED("ld.relaxed", " %0, [%1];", : "=l"(bits) : "l"(from) : "memory");
    return detail::from_bits<T>(bits);
}

template <class T> HALYARD_INLINE T load_acquire(const T *from, Scope scope) {
    u64 bits;
    HALYARD_SIZED("ld.acquire", " %0, [%1];", : "=l"(bits) : "l"(from) : "memory");
    return detail::from_bits<T>(bits);
}

template <class T> HALYARD_INLINE void store_relaxed(T *to, detail::Same<T> value, Scope scope) {
    HALYARD_SIZED("st.relaxed", " [%0], %1;", : : "l"(to), "l"(detail::to_bits(value)) : "memory");
}

template <class T> HALYARD_INLINE void store_release(T *to, detail::Same<T> value, Scope scope) {
    HALYARD_SIZED("st.release", " [%0], %1;", : : "l"(to), "l"(detail::to_bits(value)) : "memory");
}

HALYARD_INLINE void add_release(u64 *to, u64 value, Scope scope) {
    HALYARD_SCOPED("red.release", ".global.add.u64 [%0], %1;", : : "l"(to), "l"(value) : "memory");
}

#define HALYARD_ATOMIC(name, operands)                                                             \
    if constexpr (sizeof(T) == 8)                                                                  \
        HALYARD_SCOPED("atom.relaxed", ".global." name "64 %0, [%1], " operands ";",               \
                       : "=l"(old) : "l"(word), "l"(value), "l"(expected) : "memory");             \
    else                                                                                           \
        HALYARD_SCOPED("atom.relaxed", ".global." name "32 %0, [%1], " operands ";",               \
                       : "=r"(old) : "l"(word), "r"(value), "r"(expected) : "memory")

// Runs `operation` on a 32- or 64-bit integer, and returns its earlier value.
template <class T>
HALYARD_INLINE T atomic_relaxed(Atomic operation, T *word, detail::Same<T> value, Scope scope,
                                detail::Same<T> expected = 0) {
    T old = 0;
    switch (operation) {
    case Atomic::Add: HALYARD_ATOMIC("add.u", "%2"); break;
    case Atomic::And: HALYARD_ATOMIC("and.b", "%2"); break;
    case Atomic::Or: HALYARD_ATOMIC("or.b", "%2"); break;
    case Atomic::Xor: HALYARD_ATOMIC("xor.b", "%2"); break;
    case Atomic::Swap: HALYARD_ATOMIC("exch.b", "%2"); break;
    case Atomic::CompareSwap: HALYARD_ATOMIC("cas.b", "%3, %2"); break;
    }
    return old;
}

// Nanoseconds on a clock that all SMs share.
HALYARD_INLINE u64 now() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

namespace detail {

// Reads both routes' words at one instant, with acquire order.
HALYARD_INLINE u64 sum_of(const halyard_device_cell *cell, Scope scope) {
    u64 direct, queued;
    HALYARD_SCOPED("{.reg .b128 both; ld.acquire", ".global.b128 both, [%2]; mov.b128 {%0, %1}, both;}",
                   : "=l"(direct), "=l"(queued) : "l"(cell) : "memory");
    return direct + queued;
}

// One indivisible store, so whoever sees the header sees the value, with no fence.
HALYARD_INLINE void publish(halyard_device_slot *slot, u64 header, u64 value) {
    asm volatile("{.reg .b128 both; mov.b128 both, {%1, %2}; st.relaxed.sys.global.b128 [%0], both;}"
                 : : "l"(slot), "l"(header), "l"(value) : "memory");
}

// Reads a table that does not change while kernels run.
HALYARD_INLINE halyard_window_peer look_up(const halyard_window_peer *entry) {
    ulonglong2 words = __ldg(reinterpret_cast<const ulonglong2 *>(entry));
    return {reinterpret_cast<char *>(words.x), words.y};
}

// Leaves the memory system to others, once a wait has proved long.
HALYARD_INLINE void rest() { __nanosleep(256); }
constexpr u32 BUSY_POLLS = 256;

} // namespace detail

#undef HALYARD_ATOMIC
#undef HALYARD_SIZED
#undef HALYARD_SCOPED

#else // The same for CPU threads, where every scope is the system.

inline void fence(Scope) { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

template <class T> inline T load_acquire(const T *from, Scope) {
    T value;
    __atomic_load(const_cast<T *>(from), &value, __ATOMIC_ACQUIRE);
    return value;
}

template <class T> inline T load_relaxed(const T *from, Scope scope) {
    return load_acquire(from, scope);
}

template <class T> inline void store_release(T *to, detail::Same<T> value, Scope) {
    __atomic_store(to, &value, __ATOMIC_RELEASE);
}

template <class T> inline void store_relaxed(T *to, detail::Same<T> value, Scope scope) {
    store_release(to, value, scope);
}

inline void add_release(u64 *to, u64 value, Scope) { __atomic_fetch_add(to, value, __ATOMIC_RELEASE); }

template <class T>
inline T atomic_relaxed(Atomic operation, T *word, detail::Same<T> value, Scope,
                        detail::Same<T> expected = 0) {
    switch (operation) {
    case Atomic::Add: return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
    case Atomic::And: return __atomic_fetch_and(word, value, __ATOMIC_RELAXED);
    case Atomic::Or: return __atomic_fetch_or(word, value, __ATOMIC_RELAXED);
    case Atomic::Xor: return __atomic_fetch_xor(word, value, __ATOMIC_RELAXED);
    case Atomic::Swap: return __atomic_exchange_n(word, value, __ATOMIC_RELAXED);
    case Atomic::CompareSwap:
        __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    }
    return expected;
}

inline u64 now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return u64(time.tv_sec) * 1000000000 + time.tv_nsec;
}

namespace detail {

inline u64 sum_of(const halyard_device_cell *cell, Scope scope) {
    for (;;) {
        u64 direct = load_acquire(&cell->direct, scope), queued = load_acquire(&cell->queued, scope);
        if (load_acquire(&cell->direct, scope) == direct) return direct + queued;
    }
}

inline void publish(halyard_device_slot *slot, u64 header, u64 value) {
    store_relaxed(&slot->value, value, Scope::System);
    store_release(&slot->header, header, Scope::System);
}

inline halyard_window_peer look_up(const halyard_window_peer *entry) { return *entry; }

inline void rest() { sched_yield(); }
constexpr u32 BUSY_POLLS = 16;

} // namespace detail

#endif

} // namespace halyard::device
