/* Teams, their contexts, and collectives on teams and on active sets. */
#include <complex.h>

#include "check.h"

enum { MOST_PES = 16, LONG_ARRAY = 100003 };

static long source[MOST_PES * MOST_PES], dest[MOST_PES * MOST_PES];

/* Calls follow each other with no barrier between, since each must leave `source` free. */
static void exercise(shmem_team_t team) {
    int rank = shmem_team_my_pe(team), size = shmem_team_n_pes(team);
    for (int root = 0; root < size; root++) {
        source[0] = rank + 100;
        CHECK(shmem_broadcast(team, dest, source, 1, root) == 0 && dest[0] == root + 100);
    }
    for (int at = 0; at < 2 * size; at++)
        source[at] = rank * 100 + at;
    CHECK(shmem_collect(team, dest, source, rank) == 0);
    for (int member = 0, at = 0; member < size; member++)
        for (int index = 0; index < member; index++)
            CHECK(dest[at++] == member * 100 + index);
    CHECK(shmem_fcollect(team, dest, source, 2) == 0);
    for (int member = 0; member < size; member++)
        CHECK(dest[2 * member + 1] == member * 100 + 1);
    CHECK(shmem_alltoall(team, dest, source, 2) == 0);
    for (int member = 0; member < size; member++)
        CHECK(dest[2 * member + 1] == member * 100 + 2 * rank + 1);
    CHECK(shmem_alltoalls(team, dest, source, 3, 2, 1) == 0);
    for (int member = 0; member < size; member++)
        CHECK(dest[3 * member] == member * 100 + 2 * rank);
    CHECK(shmem_max_reduce(team, dest, source, 2) == 0 && dest[1] == (size - 1) * 100 + 1);
    CHECK(shmem_sync(team) == 0);
}

static void predefined_teams_work(void) {
    exercise(SHMEM_TEAM_WORLD);
    exercise(SHMEM_TEAM_SHARED);
    CHECK(shmem_team_sync(SHMEM_TEAM_INVALID) != 0 && shmem_team_n_pes(SHMEM_TEAM_INVALID) == -1);
}

static void a_teams_context_uses_its_numbers(void) {
    static int from = -1;
    int size = (pes + 1) / 2, is_member = (pes - 1 - me) % 2 == 0;
    shmem_team_t backwards, owner;
    shmem_team_config_t asked = {.num_contexts = 3}, kept;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -2, size, &asked,
                                   SHMEM_TEAM_NUM_CONTEXTS, &backwards) == 0);
    CHECK(is_member == (backwards != SHMEM_TEAM_INVALID));
    if (is_member) {
        int rank = shmem_team_my_pe(backwards);
        shmem_ctx_t context;
        CHECK(rank == (pes - 1 - me) / 2);
        CHECK(shmem_team_get_config(backwards, SHMEM_TEAM_NUM_CONTEXTS, &kept) == 0);
        CHECK(kept.num_contexts == 3 && shmem_team_create_ctx(backwards, 0, &context) == 0);
        CHECK(shmem_ctx_get_team(context, &owner) == 0 && owner == backwards);
        shmem_p(context, &from, me, (rank + 1) % size);
        shmem_wait_until(&from, SHMEM_CMP_GE, 0);
        CHECK(from == shmem_team_translate_pe(backwards, (rank + size - 1) % size, SHMEM_TEAM_WORLD));
        exercise(backwards);
    }
    shmem_team_destroy(backwards);
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes + 1, NULL, 0, &backwards) != 0);
    CHECK(backwards == SHMEM_TEAM_INVALID);
}

static void a_grid_has_rows_and_columns(void) {
    shmem_team_t row, column;
    CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, 3, NULL, 0, &row, NULL, 0, &column) == 0);
    CHECK(shmem_team_my_pe(row) == me % 3 && shmem_team_my_pe(column) == me / 3);
    CHECK(shmem_team_n_pes(column) == (pes - me % 3 + 2) / 3);
    exercise(row);
    exercise(column);
    shmem_team_destroy(row);
    shmem_team_destroy(column);
}

static void long_arrays_reduce_in_place(void) {
    long *numbers = shmem_malloc(LONG_ARRAY * sizeof *numbers);
    for (long at = 0; at < LONG_ARRAY; at++)
        numbers[at] = at * (me + 1);
    CHECK(shmem_sum_reduce(SHMEM_TEAM_WORLD, numbers, numbers, LONG_ARRAY) == 0);
    for (long at = 0; at < LONG_ARRAY; at++)
        CHECK(numbers[at] == at * pes * (pes + 1) / 2);
    shmem_free(numbers);
}

static void unusual_types_reduce(void) {
    static long double fine, total, least;
    static double complex turn, turned;
    static uint16_t bit, bits;
    /* A double would lose the small part. */
    fine = 1 + 0x1p-58L * (me == 0);
    turn = I;
    bit = 1 << me;
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &total, &fine, 1);
    shmem_min_reduce(SHMEM_TEAM_WORLD, &least, &fine, 1);
    shmem_prod_reduce(SHMEM_TEAM_WORLD, &turned, &turn, 1);
    shmem_xor_reduce(SHMEM_TEAM_WORLD, &bits, &bit, 1);
    CHECK(total == pes + 0x1p-58L && least == (pes > 1 ? 1 : fine) && bits == (1 << pes) - 1);
    CHECK(turned == (pes % 2 ? I : 1) * (pes % 4 < 2 ? 1 : -1));
}

/* Odd and even PEs form two sets, which use one pSync over and over. */
static void active_sets_work_side_by_side(void) {
    static long sync[SHMEM_SYNC_SIZE], work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];
    int start = me % 2, size = (pes - start + 1) / 2, rank = me / 2;
    for (long lap = 0; lap < 5; lap++) {
        source[0] = lap + rank;
        dest[0] = -1;
        shmem_broadcast64(dest, source, 1, size - 1, start, 1, size, sync);
        CHECK(dest[0] == (rank == size - 1 ? -1 : lap + size - 1));
        shmem_long_sum_to_all(dest, source, 1, start, 1, size, work, sync);
        CHECK(dest[0] == lap * size + size * (size - 1) / 2);
        shmem_collect64(dest, source, 1, start, 1, size, sync);
        CHECK(dest[size - 1] == lap + size - 1);
        shmem_sync(start, 1, size, sync);
        shmem_barrier(start, 1, size, sync);
    }
    shmem_barrier_all();
    for (int at = 0; at < SHMEM_SYNC_SIZE; at++)
        CHECK(sync[at] == SHMEM_SYNC_VALUE);
}

static void a_pe_with_nothing_to_collect_needs_no_source(void) {
    source[0] = me;
    CHECK(shmem_long_collect(SHMEM_TEAM_WORLD, dest, me % 2 ? source : NULL, me % 2) == 0);
    for (int at = 0; at < pes / 2; at++)
        CHECK(dest[at] == 2 * at + 1);
}

int main(int argc, char **argv) {
    const struct test_case cases[] = {
        CASE(predefined_teams_work),       CASE(a_teams_context_uses_its_numbers),
        CASE(a_grid_has_rows_and_columns), CASE(long_arrays_reduce_in_place),
        CASE(unusual_types_reduce),        CASE(active_sets_work_side_by_side),
        CASE(a_pe_with_nothing_to_collect_needs_no_source),
    };
    return run_cases(cases, COUNT(cases), argc, argv);
}
