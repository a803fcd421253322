/* How PEs wait, and how jobs end. Each case is run by itself. */
#include <signal.h>
#include <time.h>

#include "check.h"

static long flag, lock;

static void die_if_last(void) {
    shmem_barrier_all();
    if (me == pes - 1)
        raise(SIGKILL);
}

static void death_in_barrier(void) {
    die_if_last();
}

static void death_in_wait(void) {
    die_if_last();
    shmem_wait_until(&flag, SHMEM_CMP_NE, 0);
}

static void death_in_test(void) {
    die_if_last();
    while (!shmem_test(&flag, SHMEM_CMP_NE, 0)) {}
}

static void death_before_quiet(void) {
    static int process;
    process = getpid();
    shmem_barrier_all();
    int last = shmem_g(&process, pes - 1);
    die_if_last();
    while (kill(last, 0) == 0)
        usleep(1000);
    shmem_atomic_inc(&flag, pes - 1);
    shmem_quiet();
}

static void death_with_lock(void) {
    if (me == pes - 1)
        shmem_set_lock(&lock);
    die_if_last();
    shmem_set_lock(&lock);
}

static void exit_before_barrier(void) {
    if (me == pes - 1)
        exit(0);
}

static void exit_before_wait(void) {
    if (me > 0)
        exit(0);
    shmem_wait_until(&flag, SHMEM_CMP_NE, 0);
}

static void global_exit(void) {
    if (me == 1) {
        printf("buffered");
        shmem_global_exit(42);
    }
}

/* A PE that has returned from main must still serve one that has not. */
static void no_finalize(void) {
    if (me == 0) {
        usleep(200000);
        CHECK(shmem_atomic_fetch_inc(&flag, next) == 0);
    }
    printf("PE %d of %d passed\n", me, pes);
    exit(0);
}

/* PE 1 makes no call until PE 0's first put, get and atomic have all finished. */
static void busy_target(void) {
    static long data;
    if (me == 0) {
        shmem_p(&data, 3L, 1);
        shmem_quiet();
        CHECK(shmem_g(&data, 1) == 3 && shmem_atomic_fetch_add(&data, 1L, 1) == 3);
        shmem_atomic_set(&flag, 1L, 1);
    }
    while (me == 1 && !__atomic_load_n(&flag, __ATOMIC_ACQUIRE))
        usleep(1000);
}

static void long_wait(void) {
    clock_t before = clock();
    if (me == 0)
        sleep(2);
    shmem_barrier_all();
    CHECK(clock() - before < CLOCKS_PER_SEC / 4);
}

/* On one core, a wait that only spun would burn a time slice on every hop. */
static void crowded_ring(void) {
    enum { LAPS = 300 };
    clock_t before = clock();
    for (long lap = 1; lap <= LAPS; lap++) {
        shmem_wait_until(&flag, SHMEM_CMP_GE, lap - (me == 0));
        shmem_p(&flag, lap, next);
    }
    CHECK(clock() - before < LAPS * (CLOCKS_PER_SEC / 2000));
}

int main(int argc, char **argv) {
    const struct test_case cases[] = {
        CASE(death_in_barrier), CASE(death_in_wait),       CASE(death_in_test),
        CASE(death_with_lock),  CASE(exit_before_barrier), CASE(exit_before_wait),
        CASE(global_exit),      CASE(no_finalize),         CASE(busy_target),
        CASE(long_wait),        CASE(crowded_ring),        CASE(death_before_quiet),
    };
    return run_cases(cases, COUNT(cases), argc, argv);
}
