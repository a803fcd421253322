/* Transfers, atomics, waits and the heap, mostly through the C11 generic names. */
#include <sys/wait.h>

#include "check.h"

/* Runs `body` with `array` as eight zeroed elements of `type`: static ones, then in the heap. */
#define ON_STATICS_AND_HEAP(type, body)                            \
    do {                                                           \
        static type statics[8];                                    \
        type *heap = shmem_calloc(8, sizeof(type));                \
        for (int in_heap = 0; in_heap < 2; in_heap++) {            \
            type *array = in_heap ? heap : statics;                \
            body;                                                  \
            shmem_barrier_all();                                   \
        }                                                          \
        shmem_free(heap);                                          \
    } while (0)

#define TRANSFER(type)                                                              \
    {                                                                               \
        type mine[2] = {(type)(me + 1), (type)(me + 2)}, got[4] = {0};              \
        shmem_p(array, mine[0], next);                                              \
        shmem_put(SHMEM_CTX_DEFAULT, array + 1, mine, 2, next);                     \
        shmem_iput(array + 7, mine, -2, 1, 2, next);                                \
        shmem_put_nbi(array + 3, mine + 1, 1, next);                                \
        shmem_barrier_all();                                                        \
        type first = (type)(previous + 1), second = (type)(previous + 2);           \
        CHECK(array[0] == first && array[1] == first && array[2] == second);        \
        CHECK(array[3] == second && array[5] == second && array[7] == first);       \
        CHECK(array[4] == 0 && array[6] == 0);                                      \
        CHECK(shmem_g(SHMEM_CTX_DEFAULT, (const type *)array, next) == mine[0]);    \
        CHECK(shmem_g(array + 2, next) == mine[1]);                                 \
        shmem_iget(got, array + 5, 3, 2, 2, next);                                  \
        shmem_get_nbi(got + 1, array + 2, 1, next);                                 \
        shmem_quiet();                                                              \
        CHECK(got[0] == mine[1] && got[1] == mine[1] && got[2] == 0 && got[3] == mine[0]); \
    }

static void every_type_moves(void) {
#define EACH(type) ON_STATICS_AND_HEAP(type, TRANSFER(type))
    EACH(float); EACH(double); EACH(long double); EACH(char); EACH(signed char); EACH(short);
    EACH(int); EACH(long); EACH(long long); EACH(unsigned char); EACH(uint16_t); EACH(unsigned);
    EACH(size_t); EACH(unsigned long long);
#undef EACH
}

#define SWAPS(type)                                                          \
    {                                                                        \
        type earlier;                                                        \
        shmem_atomic_set(array + 1, (type)-3, next);                         \
        shmem_fence();                                                       \
        CHECK(shmem_atomic_swap(array + 1, (type)5, next) == (type)-3);      \
        shmem_atomic_swap_nbi(&earlier, array + 1, (type)6, next);           \
        shmem_quiet();                                                       \
        CHECK(earlier == 5 && shmem_atomic_fetch(array + 1, next) == 6);     \
        CHECK(shmem_g(array, next) == 0 && shmem_g(array + 2, next) == 0);   \
    }

#define SUMS(type)                                                           \
    {                                                                        \
        SWAPS(type);                                                         \
        CHECK(shmem_atomic_compare_swap(array + 1, 7, 9, next) == 6);        \
        CHECK(shmem_atomic_compare_swap(array + 1, 6, 9, next) == 6);        \
        CHECK(shmem_atomic_fetch_add(array + 1, (type)-2, next) == 9);       \
        shmem_atomic_inc(SHMEM_CTX_DEFAULT, array + 1, next);                \
        shmem_fence();                                                       \
        CHECK(shmem_atomic_fetch_inc(array + 1, next) == 8);                 \
    }

#define BITS(type)                                                           \
    {                                                                        \
        SUMS(type);                                                          \
        CHECK(shmem_atomic_fetch_or(array + 1, 6, next) == 9);               \
        CHECK(shmem_atomic_fetch_and(array + 1, 12, next) == 15);            \
        CHECK(shmem_atomic_fetch_xor(array + 1, 5, next) == 12);             \
        CHECK(shmem_atomic_fetch(array + 1, next) == 9);                     \
    }

static void every_atomic_acts_on_its_word_alone(void) {
    ON_STATICS_AND_HEAP(float, SWAPS(float));
    ON_STATICS_AND_HEAP(double, SWAPS(double));
    ON_STATICS_AND_HEAP(long long, SUMS(long long));
    ON_STATICS_AND_HEAP(int32_t, BITS(int32_t));
    ON_STATICS_AND_HEAP(unsigned, BITS(unsigned));
    ON_STATICS_AND_HEAP(uint64_t, BITS(uint64_t));
}

static void sized_transfers_count_elements(void) {
    static unsigned char target[96];
    unsigned char source[32], back[32];
    memset(source, me + 1, sizeof source);
    shmem_iput128(target, source, 2, 1, 2, next);
    shmem_put16(target + 64, source, 3, next);
    shmem_putmem(NULL, NULL, 0, next);
    shmem_barrier_all();
    for (int at = 0; at < 96; at++)
        CHECK(target[at] == (at < 70 && at / 16 % 2 == 0 ? previous + 1 : 0));
    shmem_iget128(back, target, 1, 2, 2, next);
    CHECK(memcmp(back, source, sizeof back) == 0);
}

/* A sweep this long ends in streaming stores, which take only whole, aligned lines. */
static void a_long_sweep_of_ragged_puts_moves_exactly_its_bytes(void) {
    enum { PIECE = (1 << 20) + 37, STRIDE = PIECE + 2, PIECES = 11 };
    unsigned char *target = shmem_calloc(PIECES, STRIDE), *source = malloc(PIECE);
    for (int at = 0; at < PIECE; at++)
        source[at] = at % 251 + 1;
    for (int piece = 0; piece < PIECES; piece++)
        shmem_putmem(target + piece * STRIDE + 1, source, PIECE, next);
    shmem_barrier_all();
    for (unsigned char *got = target; got < target + PIECES * STRIDE; got += STRIDE)
        CHECK(got[0] == 0 && memcmp(got + 1, source, PIECE) == 0 && got[PIECE + 1] == 0);
    shmem_barrier_all();
    /* A PE's put to itself may overlap its source. */
    shmem_putmem(target + 1, target, PIECES * STRIDE - 1, me);
    shmem_quiet();
    CHECK(memcmp(target + (PIECES - 1) * STRIDE + 2, source, PIECE) == 0);
    free(source);
    shmem_free(target);
}

/* The data is in the heap and the signal is static, so the two may take different paths. */
static void a_signal_follows_its_data(void) {
    enum { WORDS = 1 << 17, LAPS = 12 };
    static uint64_t arrived, taken;
    long *inbox = shmem_malloc(WORDS * sizeof *inbox), *outbox = malloc(WORDS * sizeof *outbox);
    for (long lap = 1; lap <= LAPS; lap++) {
        long words = WORDS >> (lap % 4 * 5);
        for (long at = 0; at < words; at++)
            outbox[at] = lap * at + me;
        if (lap % 2)
            shmem_put_signal(inbox, outbox, words, &arrived, lap, SHMEM_SIGNAL_SET, next);
        else
            shmem_put_signal_nbi(inbox, outbox, words, &arrived, 1, SHMEM_SIGNAL_ADD, next);
        CHECK(shmem_signal_wait_until(&arrived, SHMEM_CMP_GE, lap) == (uint64_t)lap);
        for (long at = words - 1; at >= 0; at--)
            CHECK(inbox[at] == lap * at + previous);
        shmem_putmem_signal(NULL, NULL, 0, &taken, 1, SHMEM_SIGNAL_ADD, previous);
        while (shmem_signal_fetch(&taken) < (uint64_t)lap) {}
        shmem_quiet();
    }
    free(outbox);
    shmem_free(inbox);
}

/* The same two kinds of memory, with the slower path first. */
static void a_fence_orders_static_data_before_the_heap(void) {
    static long count;
    long *lap_done = shmem_calloc(1, sizeof *lap_done);
    for (long lap = 1; lap <= 200; lap++) {
        shmem_atomic_inc(&count, next);
        shmem_fence();
        shmem_p(lap_done, lap, next);
        shmem_wait_until(lap_done, SHMEM_CMP_GE, lap);
        CHECK(shmem_test(&count, SHMEM_CMP_GE, lap));
    }
    shmem_free(lap_done);
}

static void waits_and_tests_pick_the_right_variables(void) {
    static int flags[4];
    const int skip_first[4] = {1, 0, 0, 0}, skip_all[4] = {1, 1, 1, 1};
    int wanted[4] = {-1, 0, -1, 7}, turns[4] = {0};
    size_t found[4];
    shmem_atomic_set(flags, -1, next);
    shmem_atomic_set(flags + 2, -1, next);
    CHECK(shmem_wait_until_any(flags, 4, skip_first, SHMEM_CMP_LT, 0) == 2);
    shmem_wait_until_all_vector(flags, 3, NULL, SHMEM_CMP_EQ, wanted);
    CHECK(shmem_wait_until_some(flags, 4, found, NULL, SHMEM_CMP_NE, 0) == 2 && found[1] == 2);
    CHECK(!shmem_test_all_vector(flags, 4, NULL, SHMEM_CMP_EQ, wanted));
    CHECK(shmem_wait_until_any(flags, 4, skip_all, SHMEM_CMP_EQ, 9) == SIZE_MAX);
    CHECK(shmem_test((unsigned *)flags, SHMEM_CMP_GT, 0u) && !shmem_test(flags, SHMEM_CMP_GT, 0));
    for (int look = 0; look < 200; look++)
        turns[shmem_test_any(flags, 4, NULL, SHMEM_CMP_EQ, -1)]++;
    CHECK(turns[0] > 0 && turns[2] > 0 && turns[0] + turns[2] == 200);
}

static void the_heap_stays_symmetric(void) {
    long *small = shmem_malloc(64), *aligned = shmem_align(1 << 22, 64);
    CHECK((uintptr_t)aligned % (1 << 22) == 0 && shmem_malloc(0) == NULL);
    long *blocker = shmem_malloc_with_hints(8, SHMEM_MALLOC_ATOMICS_REMOTE);
    shmem_p(small + 7, me + 1L, next);
    long *grown = shmem_realloc(small, 1 << 20);
    CHECK(grown != small && grown[7] == previous + 1 && shmem_g(grown + 7, next) == me + 1);
    long *reused = shmem_calloc(8, 8);
    CHECK(reused == small && reused[7] == 0);
    shmem_free(reused);
    shmem_free(blocker);
    shmem_free(aligned);
    CHECK(shmem_realloc(grown, 0) == NULL);
}

static void pointers_exist_within_the_shared_team(void) {
    static long initialised = 41;
    static const long constant = 17;
    long private, *heap = shmem_calloc(1, sizeof *heap), *theirs = shmem_ptr(heap, next);
    int shares = shmem_team_translate_pe(SHMEM_TEAM_WORLD, next, SHMEM_TEAM_SHARED) >= 0;
    CHECK(shares == (theirs != NULL) && shmem_ptr(heap, me) == heap);
    CHECK((shares && !getenv("THREAD_BEFORE_INIT")) == (shmem_ptr(&initialised, next) != NULL));
    if (theirs) {
        *theirs = 5;
        CHECK(shmem_g(heap, next) == 5);
    }
    CHECK(shmem_g(&initialised, next) == 41 && shmem_g(&constant, next) == 17);
    CHECK(shmem_addr_accessible(&initialised, next) && !shmem_addr_accessible(&private, next));
    CHECK(shmem_ptr(&private, next) == NULL && shmem_ptr(heap, pes) == NULL);
    CHECK(shmem_pe_accessible(next) && !shmem_pe_accessible(pes) && !shmem_pe_accessible(-1));
    shmem_free(heap);
}

static void a_forked_child_leaves_the_job_alone(void) {
    static volatile int value = 1;
    int status;
    if (fork() == 0) {
        value = 2;
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0 && value == 1);
}

static void deprecated_names_work(void) {
    long *word = shmalloc(sizeof *word);
    shmem_long_set(word, 1, next);
    shmem_fence();
    CHECK(shmem_fadd(word, 2L, next) == 1 && shmem_long_cswap(word, 3, 4, next) == 3);
    CHECK((shmem_swap)(word, 8, next) == 4 && shmem_finc(word, next) == 8);
    shmem_wait_until(word, _SHMEM_CMP_EQ, 9);
    (shmem_wait)(word, 0);
    CHECK(_my_pe() == me && _num_pes() == pes);
    shfree(word);
}

int main(int argc, char **argv) {
    const struct test_case cases[] = {
        CASE(every_type_moves),
        CASE(every_atomic_acts_on_its_word_alone),
        CASE(sized_transfers_count_elements),
        CASE(a_long_sweep_of_ragged_puts_moves_exactly_its_bytes),
        CASE(a_signal_follows_its_data),
        CASE(a_fence_orders_static_data_before_the_heap),
        CASE(waits_and_tests_pick_the_right_variables),
        CASE(the_heap_stays_symmetric),
        CASE(pointers_exist_within_the_shared_team),
        CASE(a_forked_child_leaves_the_job_alone),
        CASE(deprecated_names_work),
    };
    return run_cases(cases, COUNT(cases), argc, argv);
}
