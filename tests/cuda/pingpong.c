/* Half a round trip between two ranks' GPU buffers. It prints "BYTES MICROSECONDS" for each size.
 *
 * Each rank sends on what it received. The figure is the median of single round trips, and every
 * byte is checked after the first and the last of them. */
#include <mpi.h>

#include "memory.h"

enum { WARM_UP = 10, MOST_LAPS = 500 };
#define LAP_BYTES (2048 * MIB)

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

/* Fills or checks a buffer that may be longer than any pattern. */
static void stamp(char *at, size_t length, unsigned seed, bool check) {
    for (size_t done = 0; done < length; done += LONGEST_PATTERN, seed++) {
        size_t piece = length - done < LONGEST_PATTERN ? length - done : LONGEST_PATTERN;
        if (check)
            EXPECT(at + done, piece, seed);
        else
            fill(at + done, piece, seed);
    }
}

static double measure(int rank, char *out, char *in, int length) {
    static double times[WARM_UP + MOST_LAPS];
    int laps = LAP_BYTES / length < MOST_LAPS ? LAP_BYTES / length : MOST_LAPS;
    for (int lap = 0; lap < WARM_UP + laps; lap++) {
        bool checked = lap == 0 || lap == WARM_UP + laps - 1;
        if (rank == 1) {
            MPI_Recv(in, length, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Send(in, length, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
            continue;
        }
        if (checked)
            stamp(out, length, length + lap, false);
        double start = MPI_Wtime();
        MPI_Send(out, length, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(in, length, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        times[lap] = MPI_Wtime() - start;
        if (checked)
            stamp(in, length, length + lap, true);
    }
    qsort(times + WARM_UP, laps, sizeof *times, ascending);
    return times[WARM_UP + laps / 2] / 2;
}

int main(int count, char **words) {
    int rank;
    /* First, since UCX looks for a context as it starts. Both ranks use the first GPU. */
    use_gpu(0);
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    struct buffer out = allocate(PLAIN, 64 * MIB), in = allocate(PLAIN, 64 * MIB);
    for (int word = 1; word < count; word++) {
        int length = atoi(words[word]);
        MUST(length > 0 && (size_t)length <= out.length, "a size is from 1 to %zu", out.length);
        double seconds = measure(rank, out.at, in.at, length);
        if (rank == 0)
            printf("%d %.2f\n", length, seconds * 1e6);
    }
    MPI_Finalize();
    return 0;
}
