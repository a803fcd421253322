/* An MPI program that passes GPU buffers, on two ranks.
 *
 * With the argument "aware", it also uses what needs an MPI that was built for CUDA. */
#include <mpi.h>

#include "memory.h"

static int rank, other;

static void every_kind(void) {
    const size_t sizes[] = {0, 8, 1000, 4096, 100 * KIB + 1, 5 * MIB};
    unsigned seed = 0;
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct buffer own = allocate(kind, 6 * MIB), plain = allocate(PLAIN, 6 * MIB);
        for (size_t size = 0; size < sizeof sizes / sizeof *sizes; size++, seed++) {
            /* Rank 0 sends from this kind and receives into it, and rank 1 echoes. */
            char *at = (rank ? plain : own).at + 1;
            int length = sizes[size], count;
            MPI_Status status;
            if (rank == 0) {
                fill(at, length, seed);
                MPI_Send(at, length, MPI_BYTE, other, 0, MPI_COMM_WORLD);
                fill(at, length, seed + 1);
            }
            MPI_Recv(at, length + 8, MPI_BYTE, other, 0, MPI_COMM_WORLD, &status);
            MPI_Get_count(&status, MPI_BYTE, &count);
            MUST(count == length, "%d bytes came, not %d", count, length);
            EXPECT(at, length, seed);
            if (rank == 1)
                MPI_Ssend(at, length, MPI_BYTE, other, 0, MPI_COMM_WORLD);
        }
        release(own);
        release(plain);
    }
}

/* Requests are used again and again, each time with another mix of host and GPU memory. */
static void random_mix(void) {
    enum { ROUNDS = 100, LONGEST = 300 * KIB };
    struct buffer buffers[] = {allocate(HOST, 2 * LONGEST), allocate(PLAIN, 2 * LONGEST)};
    for (unsigned round = 0; round < ROUNDS; round++) {
        const unsigned char *dice = (const unsigned char *)pattern(round);
        int length = (LONGEST >> dice[0] % 17) - dice[1] % 2;
        char *out = buffers[dice[2 + rank] % 2].at, *in = buffers[dice[4 + rank] % 2].at + LONGEST;
        MPI_Request requests[2];
        fill(out, length, round + rank);
        MPI_Isend(out, length, MPI_BYTE, other, 0, MPI_COMM_WORLD, &requests[0]);
        MPI_Irecv(in, LONGEST, MPI_BYTE, other, 0, MPI_COMM_WORLD, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        EXPECT(in, length, round + other);
    }
    release(buffers[0]);
    release(buffers[1]);
}

static void other_calls(char *out, char *in) {
    enum { LENGTH = 300000, ROWS = 50, WIDTH = 100, PITCH = 256 };
    MPI_Request requests[2];
    MPI_Recv_init(in, LENGTH, MPI_BYTE, other, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Send_init(out, LENGTH, MPI_BYTE, other, 0, MPI_COMM_WORLD, &requests[1]);
    for (int round = 0; round < 3; round++) {
        fill(out, LENGTH, round + rank);
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        EXPECT(in, LENGTH, round + other);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);

    static char attached[2 * LENGTH];
    MPI_Buffer_attach(attached, sizeof attached);
    fill(out, LENGTH, 10 + rank);
    MPI_Bsend(out, LENGTH, MPI_BYTE, other, 0, MPI_COMM_WORLD);
    fill(out, LENGTH, 20 + rank);
    MPI_Recv(in, LENGTH, MPI_BYTE, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    EXPECT(in, LENGTH, 10 + other);
    MPI_Buffer_detach(&(void *){0}, &(int){0});

    MPI_Datatype rows;
    MPI_Type_vector(ROWS, WIDTH, PITCH, MPI_BYTE, &rows);
    MPI_Type_commit(&rows);
    MPI_Sendrecv(out, 1, rows, other, 0, in, 1, rows, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (size_t at = 0; at < ROWS * PITCH; at += PITCH)
        MUST(equals(in + at, WIDTH, pattern(20 + other) + at) &&
                 equals(in + at + WIDTH, PITCH - WIDTH, pattern(10 + other) + at + WIDTH),
             "the row at %zu is wrong", at);
    MPI_Type_free(&rows);

    MPI_Bcast(out, LENGTH, MPI_BYTE, 1, MPI_COMM_WORLD);
    EXPECT(out, LENGTH, 21);
}

static void collectives(char *out, char *in) {
    enum { WORDS = 20000 };
    static int own[WORDS], sums[WORDS];
    for (int index = 0; index < WORDS; index++)
        own[index] = index << rank, sums[index] = 3 * index;
    copy(out, own, sizeof own);
    MPI_Allreduce(out, in, WORDS, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MUST(equals(in, sizeof sums, (char *)sums), "the sums are wrong");
    fill(out, WORDS, rank);
    MPI_Allgather(out, WORDS, MPI_BYTE, in, WORDS, MPI_BYTE, MPI_COMM_WORLD);
    EXPECT(in + other * WORDS, WORDS, other);
}

int main(int count, char **words) {
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    other = 1 - rank;
    use_gpu(rank);
    struct buffer out = allocate(PLAIN, MIB), in = allocate(PLAIN, MIB);
    every_kind();
    random_mix();
    other_calls(out.at, in.at);
    if (count > 1 && strcmp(words[1], "aware") == 0)
        collectives(out.at, in.at);
    MPI_Finalize();
    return 0;
}
