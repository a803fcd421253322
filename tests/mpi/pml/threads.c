/* Threads that send, receive, probe, cancel and reduce at once, under MPI_THREAD_MULTIPLE. */
#include <pthread.h>

#include "check.h"

enum { THREADS = 4, LAPS = 300, SHARED_TAG = THREADS, UNUSED_TAG };

static const int sizes[] = {0, 8, 8, 700, 8, 9000, 200000};
static int rank, ranks;
static MPI_Comm own_comms[THREADS];
/* How often each message with the shared tag was received. */
static _Atomic int received[THREADS * LAPS];

/* Each thread has its own tag, so its messages come in order. */
static void exchange_in_order(int thread, int lap, int next, int previous) {
    int size = sizes[(lap + thread) % LENGTH(sizes)];
    unsigned char *out = patterned(size, lap + rank), *in = patterned(size, -1);
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    (lap % 5 ? MPI_Isend : MPI_Issend)(out, size, MPI_BYTE, next, thread, WORLD, &requests[0]);
    if (lap % 2)
        MPI_Recv(in, size, MPI_BYTE, previous, thread, WORLD, MPI_STATUS_IGNORE);
    else
        MPI_Irecv(in, size, MPI_BYTE, MPI_ANY_SOURCE, thread, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(has_pattern(in, size, lap + previous));
    free(out);
    free(in);
}

/* All threads compete for the same messages. */
static void compete(int number, int next) {
    int got;
    MPI_Message message;
    MPI_Request send;
    MPI_Isend(&number, 1, MPI_INT, next, SHARED_TAG, WORLD, &send);
    MPI_Mprobe(MPI_ANY_SOURCE, SHARED_TAG, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(&got, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    CHECK(got >= 0 && got < LENGTH(received));
    received[got]++;
}

static void cancel_and_reduce(int thread, int lap) {
    int sum, flag;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&sum, 1, MPI_INT, MPI_ANY_SOURCE, UNUSED_TAG, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &flag);
    MPI_Allreduce(&lap, &sum, 1, MPI_INT, MPI_SUM, own_comms[thread]);
    CHECK(flag && sum == lap * ranks);
}

static void *work(void *number) {
    int thread = (int)(long)number, next = (rank + 1) % ranks;
    for (int lap = 0; lap < LAPS; lap++) {
        exchange_in_order(thread, lap, next, (rank + ranks - 1) % ranks);
        compete(thread * LAPS + lap, next);
        if (lap % 10 == 0)
            cancel_and_reduce(thread, lap);
    }
    return NULL;
}

int main(int argc, char **argv) {
    int given;
    pthread_t threads[THREADS];
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &given);
    CHECK(given == MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    for (int thread = 0; thread < THREADS; thread++)
        MPI_Comm_dup(WORLD, &own_comms[thread]);
    for (long thread = 0; thread < THREADS; thread++)
        CHECK(pthread_create(&threads[thread], NULL, work, (void *)thread) == 0);
    for (int thread = 0; thread < THREADS; thread++)
        pthread_join(threads[thread], NULL);
    for (int number = 0; number < LENGTH(received); number++)
        CHECK(received[number] == 1);
    if (rank == 0)
        puts("passed");
    return MPI_Finalize();
}
