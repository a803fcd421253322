/* One-sided calls on each kind of window, with active and passive targets. With an argument, it
 * runs under MPI_THREAD_MULTIPLE. */
#include "check.h"

enum { PUT, SUM, TICKET, OWNER, BULK, WORDS = BULK + 20000 };

static int rank, ranks;

/* `base` is where the words lie on each rank, in bytes from the window's start. */
static void exercise(MPI_Win window, long *own, const MPI_Aint *base) {
#define AT(target, word) target, base[target] + (word) * (MPI_Aint)sizeof(long)
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    long mine = rank + 1, zero = 0, one = 1, ticket, before, totals[2];
    static long bulk[WORDS - BULK];
    for (int word = 0; word < WORDS; word++)
        own[word] = word < BULK ? 0 : word + rank;

    MPI_Win_fence(0, window);
    MPI_Put(&mine, 1, MPI_LONG, AT(next, PUT), 1, MPI_LONG, window);
    MPI_Accumulate(&mine, 1, MPI_LONG, AT(0, SUM), 1, MPI_LONG, MPI_SUM, window);
    MPI_Get(bulk, LENGTH(bulk), MPI_LONG, AT(next, BULK), LENGTH(bulk), MPI_LONG, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(own[PUT] == previous + 1 && own[SUM] == (rank == 0 ? ranks * (ranks + 1) / 2 : 0));
    for (int word = 0; word < LENGTH(bulk); word++)
        CHECK(bulk[word] == BULK + word + next);

    /* Rank 0 serves its last caller from inside a blocking receive. */
    MPI_Barrier(WORLD);
    if (rank == 0)
        MPI_Recv(NULL, 0, MPI_INT, ranks - 1, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Fetch_and_op(&one, &ticket, MPI_LONG, AT(0, TICKET), MPI_SUM, window);
    MPI_Compare_and_swap(&mine, &zero, &before, MPI_LONG, AT(0, OWNER), window);
    MPI_Win_unlock(0, window);
    if (rank == ranks - 1)
        MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
    MPI_Allreduce((long[]){ticket, before == 0}, totals, 2, MPI_LONG, MPI_SUM, WORLD);
    CHECK(totals[0] == ranks * (ranks - 1) / 2 && totals[1] == 1);
}

int main(int argc, char **argv) {
    int level = argc > 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, given;
    MPI_Init_thread(&argc, &argv, level, &given);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(given == level);
    MPI_Aint size = WORDS * sizeof(long), *base = calloc(ranks, sizeof *base), address;
    long *own = malloc(size), *allocated;
    MPI_Win window;

    MPI_Win_allocate(size, 1, MPI_INFO_NULL, WORLD, &allocated, &window);
    exercise(window, allocated, base);
    MPI_Win_free(&window);

    MPI_Comm machine;
    int neighbours;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    MPI_Comm_size(machine, &neighbours);
    if (neighbours == ranks) {
        MPI_Win_allocate_shared(size, 1, MPI_INFO_NULL, WORLD, &allocated, &window);
        exercise(window, allocated, base);
        MPI_Win_free(&window);
    }

    MPI_Win_create(own, size, 1, MPI_INFO_NULL, WORLD, &window);
    exercise(window, own, base);
    MPI_Win_free(&window);

    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, own, size);
    MPI_Get_address(own, &address);
    MPI_Allgather(&address, 1, MPI_AINT, base, 1, MPI_AINT, WORLD);
    exercise(window, own, base);
    MPI_Win_detach(window, own);
    MPI_Win_free(&window);

    if (rank == 0)
        puts("passed");
    return MPI_Finalize();
}
