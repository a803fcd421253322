/* Three ranks of an MPI program that cannot finish, by a deadlock or by `death ERROR_FILE`. */
#include <fcntl.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

enum { LONG = 1 << 20 };

static char bytes[LONG];

/* Each rank waits for the next, in its own way. Rank 1 has sent, but with the wrong tag. */
static void deadlock(int rank) {
    if (rank == 0)
        MPI_Recv(bytes, 4, MPI_BYTE, 1, 70, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) {
        MPI_Send(bytes, 4, MPI_BYTE, 0, 71, WORLD);
        MPI_Send(bytes, LONG, MPI_BYTE, 2, 72, WORLD);
    }
    if (rank == 2)
        MPI_Probe(0, 73, WORLD, MPI_STATUS_IGNORE);
}

/* Rank 2 dies while rank 0 waits for it. */
static void death(int rank) {
    if (rank == 2) {
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        raise(SIGKILL);
    }
    if (rank == 0) {
        MPI_Send(NULL, 0, MPI_BYTE, 2, 0, WORLD);
        MPI_Recv(bytes, 4, MPI_BYTE, 2, 0, WORLD, MPI_STATUS_IGNORE);
    }
    pause();
}

int main(int argc, char **argv) {
    int rank, dies = argc > 2 && !strcmp(argv[1], "death");
    /* The launcher sees only this parent, which outlives the rank. */
    if (dies && fork() != 0)
        return sleep(600);
    /* MPICH's launcher drops what it has not yet read when a rank aborts, so a file gets it. */
    if (dies && dup2(open(argv[2], O_WRONLY | O_APPEND), STDERR_FILENO) < 0)
        return 2;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Barrier(WORLD);
    printf("rank %d is process %d\n", rank, getpid());
    fflush(stdout);
    (dies ? death : deadlock)(rank);
    return MPI_Finalize();
}
