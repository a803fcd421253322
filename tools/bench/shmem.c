/* The one OpenSHMEM benchmark that runs on Halyard and on its peer. harness.h has its arguments. */
#include <shmem.h>

#include "harness.h"

static int rank, other;

/* In the heap, where every library is at its fastest. Each word has a cache line to itself. */
static struct {
    _Alignas(2 * LINE) long word;
    _Alignas(2 * LINE) long agreed;
} *shared;

static void start_from(long value) {
    shared->word = value;
    shmem_barrier_all();
}

/* Rank 0 has made `count` calls since `start`, which must have left `expected` at rank 1. */
static double finish(double start, long count, long expected) {
    shmem_quiet();
    double time = (now() - start) / count;
    shmem_barrier_all();
    if (rank == 1 && shared->word != expected)
        fail("a word ended with the wrong value");
    return time;
}

static double put(const struct messages *messages, long count) {
    start_from(0);
    double start = now();
    for (long lap = 1; rank == 0 && lap <= count; lap++)
        shmem_putmem(&shared->word, &lap, messages->size < sizeof lap ? messages->size : sizeof lap, 1);
    return finish(start, count, count);
}

static double get(const struct messages *messages, long count) {
    long sum = 0, value = 0;
    start_from(rank * 3);
    double start = now();
    for (long lap = 0; rank == 0 && lap < count; lap++) {
        shmem_getmem(&value, &shared->word, messages->size < sizeof lap ? messages->size : sizeof lap, 1);
        sum += value;
    }
    if (rank == 0 && sum != 3 * count)
        fail("a get fetched the wrong value");
    return finish(start, count, 3);
}

static double fetch_add(const struct messages *messages, long count) {
    (void)messages;
    start_from(0);
    double start = now();
    for (long lap = 0; rank == 0 && lap < count; lap++)
        if (shmem_long_atomic_fetch_add(&shared->word, 1, 1) != lap)
            fail("an atomic fetched the wrong value");
    return finish(start, count, count);
}

/* Half a round trip of a put and a wait. */
static double ping_pong(const struct messages *messages, long count) {
    (void)messages;
    start_from(0);
    double start = now();
    for (long lap = 1; lap <= count; lap++) {
        if (rank == 0)
            shmem_long_p(&shared->word, lap, other);
        shmem_long_wait_until(&shared->word, SHMEM_CMP_EQ, lap);
        if (rank == 1)
            shmem_long_p(&shared->word, lap, other);
    }
    return finish(start, 2 * count, count);
}

static double barrier(const struct messages *messages, long count) {
    (void)messages;
    start_from(0);
    double start = now();
    for (long lap = 0; lap < count; lap++)
        shmem_barrier_all();
    return finish(start, count, 0);
}

/* Windows of puts from rank 0. Rank 1 reads each window, then asks for the next. */
static double bandwidth(const struct messages *messages, long count) {
    start_from(0);
    double start = now();
    for (long lap = 0; lap < count; lap++) {
        if (rank == 0) {
            for (int slot = 0; slot < messages->window; slot++) {
                stamp(messages, outgoing(messages, slot), lap * messages->window + slot);
                shmem_putmem(incoming(messages, slot), outgoing(messages, slot), messages->size, other);
            }
            shmem_fence();
            shmem_long_p(&shared->word, lap + 1, other);
        }
        shmem_long_wait_until(&shared->word, SHMEM_CMP_EQ, lap + 1);
        if (rank == 1) {
            consume_window(messages, lap);
            shmem_long_p(&shared->word, lap + 1, other);
        }
    }
    return finish(start, count * messages->window, count);
}

static long agree(long value) {
    shared->agreed = value;
    shmem_barrier_all();
    value = shmem_long_g(&shared->agreed, 0);
    shmem_barrier_all();
    return value;
}

int main(int argc, char **argv) {
    static const struct pattern patterns[] = {
        {"put", put, 1, 0},
        {"get", get, 1, 0},
        {"fetch-add", fetch_add, 1, 0},
        {"ping-pong", ping_pong, 1, 0},
        {"barrier", barrier, 1, 0},
        {"bandwidth", bandwidth, WINDOW, 2},
        {NULL, NULL, 0, 0},
    };
    shmem_init();
    if (shmem_n_pes() != 2)
        fail("it needs two PEs");
    rank = shmem_my_pe();
    other = 1 - rank;
    shared = shmem_align(2 * LINE, sizeof *shared);
    struct program program = {rank, patterns, agree, shmem_align(4096, ARENA)};
    if (!shared || !program.incoming)
        fail("the symmetric heap is too small");
    int status = harness_main(&program, argc, argv);
    shmem_finalize();
    return status;
}
