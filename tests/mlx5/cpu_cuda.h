// As much of CUDA as lets a host compiler build NVIDIA's IBGDA header, for a grid of one thread.
#pragma once

#include <algorithm>
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include <cuda/atomic>
#include <cuda/std/type_traits>
#include <cuda_runtime.h>

constexpr uint3 threadIdx = {0, 0, 0}, blockIdx = {0, 0, 0}, blockDim = {1, 1, 1}, gridDim = {1, 1, 1};
constexpr int warpSize = 32;

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
inline void __syncthreads() {}
inline void __syncwarp(unsigned = 0) {}
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned long long __brevll(unsigned long long) { abort(); }
inline int __all_sync(unsigned, int holds) { return holds; }
inline unsigned __activemask() { return 1; }
template <class T> T __shfl_sync(unsigned, T value, int) { return value; }
template <class T> unsigned __match_all_sync(unsigned mask, T, int *all) { return *all = 1, mask; }

#define CPU_ATOMIC(name, result, ...)                                                              \
    template <class T, class V> T name(T *word, ##__VA_ARGS__, V value) {                          \
        const T old = *word;                                                                       \
        return __threadfence(), *word = (result), old;                                             \
    }
#define CPU_ATOMICS(scope)                                                                         \
    CPU_ATOMIC(atomicAdd##scope, old + value)                                                      \
    CPU_ATOMIC(atomicOr##scope, old | value)                                                       \
    CPU_ATOMIC(atomicExch##scope, value)                                                           \
    CPU_ATOMIC(atomicMax##scope, std::max<T>(old, value))                                          \
    CPU_ATOMIC(atomicCAS##scope, old == expected ? value : old, V expected)
CPU_ATOMICS() CPU_ATOMICS(_block) CPU_ATOMICS(_system)

#define __CUDA_ARCH__ 900
