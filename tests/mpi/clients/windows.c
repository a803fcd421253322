/* One-sided calls on heap memory, for any MPI. With an argument, a put must also arrive while its
 * target makes no calls. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { LARGEST, SMALLEST, PARITY, TICKETS, FLAG, BULK, WORDS = BULK + 50000, LAPS = 10 };

static int rank, ranks;

static void expect(long value, long wanted, const char *what) {
    if (value != wanted) {
        fprintf(stderr, "rank %d: %s is %ld, not %ld\n", rank, what, value, wanted);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static long fetch(MPI_Win window, int word, MPI_Op op, long operand) {
    long earlier;
    MPI_Fetch_and_op(&operand, &earlier, MPI_LONG, 0, word, op, window);
    MPI_Win_flush(0, window);
    return earlier;
}

static void reductions_keep_their_signs_and_totals(MPI_Win window) {
    for (int lap = 0; lap < LAPS; lap++)
        fetch(window, TICKETS, MPI_SUM, 1);
    fetch(window, LARGEST, MPI_MAX, rank - 1);
    fetch(window, SMALLEST, MPI_MIN, rank - 1);
    fetch(window, PARITY, MPI_LXOR, 6);
    MPI_Barrier(MPI_COMM_WORLD);
    expect(fetch(window, TICKETS, MPI_NO_OP, 0), LAPS * ranks, "the sum");
    expect(fetch(window, LARGEST, MPI_NO_OP, 0), ranks - 2, "the maximum");
    expect(fetch(window, SMALLEST, MPI_NO_OP, 0), -1, "the minimum");
    expect(fetch(window, PARITY, MPI_NO_OP, 0), ranks % 2, "the parity");
}

static void get_returns_what_was_put(MPI_Win window) {
    static long out[WORDS - BULK], in[WORDS - BULK];
    int next = (rank + 1) % ranks, count = WORDS - BULK;
    for (int at = 0; at < count; at++)
        out[at] = at * ranks + rank;
    MPI_Put(out, count, MPI_LONG, next, BULK, count, MPI_LONG, window);
    MPI_Win_flush(next, window);
    MPI_Get(in, count, MPI_LONG, next, BULK, count, MPI_LONG, window);
    MPI_Win_flush(next, window);
    for (int at = 0; at < count; at++)
        expect(in[at], out[at], "a word that came back");
}

/* Each rank waits outside MPI for the one before it. */
static void put_reaches_a_target_that_makes_no_calls(MPI_Win window, volatile long *own) {
    long raised = 1;
    while (rank != 0 && !own[FLAG])
        usleep(1000);
    if (rank + 1 < ranks) {
        MPI_Put(&raised, 1, MPI_LONG, rank + 1, FLAG, 1, MPI_LONG, window);
        MPI_Win_flush(rank + 1, window);
    }
}

int main(int argc, char **argv) {
    long *own = calloc(WORDS, sizeof *own);
    MPI_Win window;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Win_create(own, WORDS * sizeof *own, sizeof *own, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    reductions_keep_their_signs_and_totals(window);
    get_returns_what_was_put(window);
    MPI_Barrier(MPI_COMM_WORLD);
    if (argc > 1)
        put_reaches_a_target_that_makes_no_calls(window, own);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    if (rank == 0)
        puts("passed");
    return MPI_Finalize();
}
