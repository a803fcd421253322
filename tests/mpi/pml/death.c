/* Rank 2 is killed while rank 0 waits for it in several ways. Each wait must end in an error, and
 * ranks 0 and 1 must still reach each other. The launcher is told to let the survivors run. */
#include <signal.h>
#include <unistd.h>

#include "check.h"

enum { VICTIM = 2, LARGE = 1 << 20, GO = 1 };

static void fail_every_wait(void) {
    unsigned char *bytes = patterned(LARGE, 0);
    int word;
    MPI_Request requests[3];
    MPI_Isend(bytes, LARGE, MPI_BYTE, VICTIM, 0, WORLD, &requests[0]);
    MPI_Irecv(&word, 1, MPI_INT, VICTIM, 0, WORLD, &requests[1]);
    MPI_Irecv(&word, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, &requests[2]);
    CHECK(MPI_Send(NULL, 0, MPI_INT, VICTIM, GO, WORLD) == MPI_SUCCESS);
    CHECK(MPI_Recv(&word, 1, MPI_INT, VICTIM, 0, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    for (int at = 0; at < LENGTH(requests); at++)
        CHECK(MPI_Wait(&requests[at], MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Send(&word, 1, MPI_INT, VICTIM, 0, WORLD) != MPI_SUCCESS);
    CHECK(MPI_Probe(VICTIM, 0, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Probe(MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Recv(&word, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 0) {
        fail_every_wait();
        CHECK(MPI_Ssend(NULL, 0, MPI_INT, 1, GO, WORLD) == MPI_SUCCESS);
    } else {
        CHECK(MPI_Recv(NULL, 0, MPI_INT, 0, GO, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    }
    if (rank == VICTIM)
        raise(SIGKILL);
    printf("rank %d survived\n", rank);
    fflush(stdout);
    /* MPI_Finalize would wait in the launcher for the dead rank. */
    _exit(0);
}
