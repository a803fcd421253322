/* An ordinary MPI program, which knows nothing of Halyard. `make run` runs it.
 *
 * Messages of a few sizes go round a ring of all ranks, and each rank checks what it receives.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { LAPS = 100, LONGEST = 4 << 20 };

static unsigned char expected(int sender, int lap, int at) {
    return (unsigned char)(sender * 31 + lap * 7 + at + (at >> 8));
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    unsigned char *outgoing = malloc(LONGEST), *incoming = malloc(LONGEST);
    if (!outgoing || !incoming)
        MPI_Abort(MPI_COMM_WORLD, 1);

    const int sizes[] = {8, 4 << 10, 64 << 10, LONGEST};
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
        int size = sizes[index], laps = size == LONGEST ? LAPS / 20 : LAPS;
        for (int lap = 0; lap < laps; lap++) {
            for (int at = 0; at < size; at++)
                outgoing[at] = expected(rank, lap, at);
            MPI_Sendrecv(outgoing, size, MPI_BYTE, next, lap, incoming, size, MPI_BYTE, previous,
                         lap, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            for (int at = 0; at < size; at++) {
                if (incoming[at] != expected(previous, lap, at)) {
                    fprintf(stderr, "rank %d: byte %d of %d is wrong\n", rank, at, size);
                    MPI_Abort(MPI_COMM_WORLD, 1);
                }
            }
        }
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0)
            printf("%d ranks each passed on %3d messages of %7d bytes, intact\n", ranks, laps, size);
    }
    free(outgoing);
    free(incoming);
    return MPI_Finalize();
}
