// The benchmarks of bench.cuh on NVSHMEM.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "bench.cuh"

using namespace bench;

struct Net {
    int rank;
    Word *memory, *signal;

    __device__ Net link(int) const { return *this; }
    __device__ void put_and_signal(Word to, Word from, Word count) const {
        nvshmem_ulong_put_signal_nbi(memory + to, memory + from, 1, signal, count, NVSHMEM_SIGNAL_SET,
                                     1 - rank);
    }
    __device__ void value_and_signal(Word to, Word value, Word count) const {
        nvshmem_ulong_p(memory + to, value, 1 - rank);
        nvshmem_fence();
        nvshmemx_signal_op(signal, count, NVSHMEM_SIGNAL_SET, 1 - rank);
    }
    __device__ void put_after_signal(Word at, Word from) const {
        nvshmem_ulong_put_signal_nbi(memory + at + 1, memory + from, 1, memory + at, 1,
                                     NVSHMEM_SIGNAL_SET, 1 - rank);
    }
    __device__ bool await_signal_at(Word at) const {
        return nvshmem_signal_wait_until(memory + at, NVSHMEM_CMP_GE, 1);
    }
    __device__ bool await_signal(Word count) const {
        return nvshmem_signal_wait_until(signal, NVSHMEM_CMP_GE, count);
    }
    __device__ void start_put(Word to, Word from) const {
        nvshmem_ulong_put_nbi(memory + to, memory + from, 1, 1 - rank);
    }
    __device__ void start_put_by_block(Word to, Word from, Word words) const {
        nvshmemx_ulong_put_nbi_block(memory + to, memory + from, words, 1 - rank);
    }
    __device__ void quiet() const { nvshmem_quiet(); }
};

int main() {
    start_ranks(2, false, [](Seat seat) {
        cudaSetDevice(0);
        nvshmemx_uniqueid_t ids[2] = {NVSHMEMX_UNIQUEID_INITIALIZER, NVSHMEMX_UNIQUEID_INITIALIZER},
                            own = ids[0];
        if (seat.rank == 0) REQUIRE(nvshmemx_get_uniqueid(&own) == 0);
        Seat::all_gather(&seat, &own, ids, sizeof own);
        nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
        nvshmemx_set_attr_uniqueid_args(seat.rank, 2, &ids[0], &attributes);
        REQUIRE(nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) == 0);
        const Net net = {seat.rank, (Word *)nvshmem_malloc(BYTES), (Word *)nvshmem_calloc(1, sizeof(Word))};
        REQUIRE(net.memory && net.signal && nvshmem_ptr(net.memory, 1 - seat.rank));
        direct_figures(seat, net);
        nvshmem_finalize();
    });
}
