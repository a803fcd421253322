/* Every PE puts to, gets from and counts on every other, wherever that runs. */
#include "../shmem/check.h"

enum { WORDS = 1 << 17 };

static long word(int from, int to, long at) {
    return at * 10000 + from * 100 + to;
}

static void all_reach_all(void) {
    static long arrivals;
    long *inbox = shmem_malloc((size_t)pes * WORDS * sizeof *inbox), *mine = inbox + me * WORDS;
    long *block = malloc(WORDS * sizeof *block);
    CHECK(inbox && block);
    for (int pe = 0; pe < pes; pe++) {
        for (long at = 0; at < WORDS; at++)
            block[at] = word(me, pe, at);
        shmem_long_put(mine, block, WORDS, pe);
        shmem_fence();
        CHECK(shmem_long_atomic_fetch_inc(&arrivals, pe) < pes);
    }
    shmem_long_wait_until(&arrivals, SHMEM_CMP_EQ, pes);
    for (int pe = 0; pe < pes; pe++) {
        shmem_long_get(block, mine, WORDS, pe);
        for (long at = 0; at < WORDS; at++)
            CHECK(block[at] == word(me, pe, at) && inbox[pe * WORDS + at] == word(pe, me, at));
    }
    printf("PE %d shares memory with %d of %d\n", me, shmem_team_n_pes(SHMEM_TEAM_SHARED), pes);
    free(block);
    shmem_free(inbox);
}

int main(int argc, char **argv) {
    const struct test_case cases[] = {CASE(all_reach_all)};
    return run_cases(cases, COUNT(cases), argc, argv);
}
