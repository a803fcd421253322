/* What the OpenSHMEM test programs share: a check that ends the job, and a choice of cases. */
#include <pthread.h>
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                  \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            fprintf(stderr, "%s:%d: PE %d: not so: %s\n", __FILE__, __LINE__, me, #condition); \
            shmem_global_exit(1);                                                         \
        }                                                                                 \
    } while (0)

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CASE(function) {#function, function}

struct test_case {
    const char *name;
    void (*run)(void);
};

/* This PE, how many there are, and its neighbours in the ring. */
static int me, pes, next, previous;

static void *stand_by(void *unused) {
    pause();
    return unused;
}

/* Runs the case that the first argument names, or all of them. */
static int run_cases(const struct test_case *cases, size_t count, int argc, char **argv) {
    int provided, ran = 0;
    pthread_t bystander;
    if (getenv("THREAD_BEFORE_INIT"))
        CHECK(pthread_create(&bystander, NULL, stand_by, NULL) == 0);
    CHECK(shmem_init_thread(SHMEM_THREAD_MULTIPLE, &provided) == 0);
    CHECK(provided == SHMEM_THREAD_MULTIPLE);
    me = shmem_my_pe();
    pes = shmem_n_pes();
    next = (me + 1) % pes;
    previous = (me + pes - 1) % pes;
    for (size_t index = 0; index < count; index++) {
        if (argc < 2 || strcmp(argv[1], cases[index].name) == 0) {
            cases[index].run();
            shmem_barrier_all();
            ran++;
        }
    }
    CHECK(ran > 0);
    shmem_finalize();
    printf("PE %d of %d passed\n", me, pes);
    return 0;
}
