// The benchmarks that Halyard and NVSHMEM both run, between two ranks. Rank 0 prints "NAME VALUE".
//
// A `Net` is passed to kernels. It has `rank`, `memory`, and `link(context)`, whose result makes the
// calls to the other rank. Places are indices of words in the symmetric memory.
#pragma once

#include <vector>

#include "ranks.h"

namespace bench {

using Word = unsigned long;

// The memory is a source and then an inbox, each of this many words.
constexpr Word HALF = 8 << 20, BYTES = 2 * HALF * sizeof(Word);

__host__ __device__ inline Word payload(int rank, Word index) {
    return (index + 1) * 0x9e3779b97f4a7c15 + rank;
}

static __global__ void prepare(Word *memory, int rank, Word count) {
    for (Word i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        memory[i] = payload(rank, i), memory[HALF + i] = 0;
}

static __device__ Word wrong_words, started, ended;

static __global__ void verify(const Word *memory, int from, Word count, Word stride) {
    for (Word i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        if (const Word at = (i + 1) * stride - 1; memory[HALF + at] != payload(from, at)) wrong_words = 1;
}

// Kernels note when their first thread began, and when their last one ended.
__device__ inline void note(Word &moment) {
    Word time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time) : : "memory");
    auto *place = reinterpret_cast<unsigned long long *>(&moment);
    if (threadIdx.x % 32 == 0) &moment == &started ? atomicMin(place, time) : atomicMax(place, time);
}

// What a round trip sends, and how the other side sees it come.
enum Trip { PUT_AND_SIGNAL, VALUE_AND_SIGNAL, PUT_BESIDE_SIGNAL, VALUE_ALONE };
constexpr Word WARM_TRIPS = 100;

template <Trip Kind, class Net> __global__ void round_trips(Net net, Word count, Word signalled) {
    const auto link = net.link(0);
    const auto send = [&](Word i) {
        if constexpr (Kind == PUT_AND_SIGNAL) link.put_and_signal(HALF + i, i, signalled + i + 1);
        if constexpr (Kind == VALUE_AND_SIGNAL)
            link.value_and_signal(HALF + i, payload(net.rank, i), signalled + i + 1);
        if constexpr (Kind == PUT_BESIDE_SIGNAL) link.put_after_signal(HALF + 2 * i, 2 * i + 1);
        if constexpr (Kind == VALUE_ALONE) link.value(HALF + i, payload(net.rank, i));
    };
    for (Word i = 0; i < WARM_TRIPS + count; i++) {
        if (i == WARM_TRIPS) note(started);
        if (net.rank == 0) send(i);
        if constexpr (Kind == VALUE_ALONE) {
            if (!link.await_word(HALF + i)) return;
        } else if constexpr (Kind == PUT_BESIDE_SIGNAL) {
            if (!link.await_signal_at(HALF + 2 * i)) return;
        } else if (!link.await_signal(signalled + i + 1)) return;
        if (net.rank == 1) send(i);
    }
    note(ended);
    link.quiet();
}

// So few words that their source stays in the nearest cache, and the calls are all that is timed.
constexpr Word LAP = 1024;

template <class Net> __global__ void warp_of_puts(Net net, Word count) {
    const auto link = net.link(0);
    note(started);
    for (Word i = threadIdx.x; i < count; i += 32) link.start_put(HALF + i % LAP, i % LAP);
    link.quiet();
    note(ended);
}

template <class Net> __global__ void __launch_bounds__(1024) long_put(Net net, Word repeats) {
    const Word words = HALF / gridDim.x, first = blockIdx.x * words;
    const auto link = net.link(0);
    note(started);
    for (Word i = 0; i < repeats; i++) link.start_put_by_block(HALF + first, first, words);
    __syncthreads();
    if (threadIdx.x == 0) link.quiet();
    note(ended);
}

inline void settle() {
    const cudaError_t error = cudaDeviceSynchronize();
    if (error || cudaPeekAtLastError()) FAIL("%s", cudaGetErrorString(cudaGetLastError()));
}

// Runs `launch` twice, and returns the microseconds that this rank's second kernel took. Rank 1 must
// then have the last word of each of `count` runs of `stride`.
template <class Net, class Launch>
double time(const Seat &seat, const Net &net, Word count, Word stride, Launch launch) {
    Word first = 0, last = 0, wrong = 0;
    for (int run = 0; run < 2; run++) {
        cudaMemcpyToSymbol(started, &(first = ~0ul), sizeof first);
        prepare<<<256, 256>>>(net.memory, net.rank, count * stride), settle(), seat.meet();
        launch(), settle(), seat.meet();
        if (net.rank == 1) verify<<<256, 256>>>(net.memory, 0, count, stride);
        cudaMemcpyFromSymbol(&wrong, wrong_words, sizeof wrong), settle();
        REQUIRE(!wrong);
    }
    cudaMemcpyFromSymbol(&first, started, sizeof first), cudaMemcpyFromSymbol(&last, ended, sizeof last);
    REQUIRE(net.rank == 1 || last > first);
    return (last - first) / 1e3;
}

inline void report(const Seat &seat, const char *name, double value) {
    if (seat.rank == 0) printf("%s %.4g\n", name, value), fflush(stdout);
}

// `signalled` is the signal's value so far.
template <Trip Kind, class Net>
double round_trip(const Seat &seat, const Net &net, Word count, Word &signalled) {
    return time(seat, net, WARM_TRIPS + count, Kind == PUT_BESIDE_SIGNAL ? 2 : 1, [&] {
        round_trips<Kind><<<1, 1>>>(net, count, signalled);
        if (Kind <= VALUE_AND_SIGNAL) signalled += WARM_TRIPS + count;
    }) / count;
}

template <class Net> double bandwidth(const Seat &seat, const Net &net, int blocks, Word repeats) {
    return repeats * HALF * sizeof(Word) / 1e3 / time(seat, net, HALF, 1, [&] {
        if (net.rank == 0) long_put<<<blocks, 1024>>>(net, repeats);
    });
}

template <class Net> void direct_figures(const Seat &seat, const Net &net) {
    constexpr Word PUTS = 1 << 19;
    Word signalled = 0;
    report(seat, "put_round_trip_us", round_trip<PUT_AND_SIGNAL>(seat, net, 10000, signalled));
    report(seat, "value_round_trip_us", round_trip<VALUE_AND_SIGNAL>(seat, net, 10000, signalled));
    report(seat, "pair_round_trip_us", round_trip<PUT_BESIDE_SIGNAL>(seat, net, 10000, signalled));
    report(seat, "warp_puts_M/s", PUTS / time(seat, net, LAP, 1, [&] {
        if (net.rank == 0) warp_of_puts<<<1, 32>>>(net, PUTS);
    }));
    // Each library at the number of blocks that suits it.
    double best = 0;
    for (int blocks : {128, 256, 1024}) best = std::max(best, bandwidth(seat, net, blocks, 1));
    report(seat, "long_put_GB/s", best);
}

} // namespace bench
