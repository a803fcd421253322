/* Threads of every PE fight over the same words and locks, and the totals must be exact. */
#include "check.h"

enum { THREADS = 2, ADDS = 2000, TURNS = 100 };

static struct shared {
    long tickets, ticket_sum, lock, guarded;
    int swapped;
    unsigned toggled;
} statics, *heap;

static void *add(void *argument) {
    struct shared *words = argument;
    shmem_ctx_t context;
    long ticket_sum = 0;
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &context) == 0);
    for (int lap = 0; lap < ADDS; lap++) {
        /* Half go through the context that all the threads share. */
        ticket_sum += shmem_atomic_fetch_inc(lap % 2 ? context : SHMEM_CTX_DEFAULT, &words->tickets, 0);
        shmem_atomic_xor(context, &words->toggled, 1u << lap % 8, 0);
    }
    for (int lap = 0, seen = 0; lap < TURNS;) {
        int expected = seen;
        seen = shmem_atomic_compare_swap(context, &words->swapped, expected, expected + 1, 0);
        lap += seen == expected;
    }
    shmem_atomic_add(context, &words->ticket_sum, ticket_sum, 0);
    shmem_ctx_destroy(context);
    return NULL;
}

static void *take_turns(void *argument) {
    struct shared *words = argument;
    for (int turn = 0; turn < TURNS; turn++) {
        if (turn % 10)
            shmem_set_lock(&words->lock);
        else
            while (shmem_test_lock(&words->lock)) {}
        shmem_p(&words->guarded, shmem_g(&words->guarded, pes - 1) + 1, pes - 1);
        shmem_clear_lock(&words->lock);
    }
    return NULL;
}

static void in_threads(void *(*work)(void *), struct shared *words) {
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++)
        CHECK(pthread_create(&threads[index], NULL, work, words) == 0);
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
    shmem_barrier_all();
}

static void contend(struct shared *words) {
    long fighters = pes * THREADS, tickets = fighters * ADDS;
    struct shared totals;
    in_threads(add, words);
    shmem_getmem(&totals, words, sizeof totals, 0);
    CHECK(totals.tickets == tickets && totals.ticket_sum == tickets * (tickets - 1) / 2);
    CHECK(totals.swapped == fighters * TURNS && totals.toggled == 0);
    in_threads(take_turns, words);
    CHECK(shmem_g(&words->guarded, pes - 1) == fighters * TURNS && words->lock == 0);
}

static void on_static_data(void) {
    contend(&statics);
}

static void on_the_heap(void) {
    heap = shmem_calloc(1, sizeof *heap);
    contend(heap);
}

int main(int argc, char **argv) {
    const struct test_case cases[] = {CASE(on_static_data), CASE(on_the_heap)};
    return run_cases(cases, COUNT(cases), argc, argv);
}
