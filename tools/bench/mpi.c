/* The one MPI benchmark that runs on Halyard and on every peer. harness.h has its arguments. */
#include <mpi.h>
#include <stdlib.h>

#include "harness.h"

enum { DATA = 1, SIGNAL = 0, FIRST_DEEP_TAG = 2 };

static int rank, other;

#if defined(MPICH_VERSION) && !defined(I_MPI_VERSION)
/* The packaged MPICH yields at every poll, with no setting against it, and that system call would
 * be all that is measured. Each rank has a core to itself here, so the call can do nothing. */
int sched_yield(void) {
    return 0;
}
#endif

static void signal_other(void) {
    MPI_Send(NULL, 0, MPI_BYTE, other, SIGNAL, MPI_COMM_WORLD);
}

static void await_other(void) {
    MPI_Recv(NULL, 0, MPI_BYTE, other, SIGNAL, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* MPICH's constant is not null, and GCC would take it for an array that is too short. */
static MPI_Status *volatile no_statuses = MPI_STATUSES_IGNORE;

static void wait_for(int count, MPI_Request *requests) {
    MPI_Waitall(count, requests, no_statuses);
}

static void send_data(const unsigned char *message, size_t size) {
    MPI_Send(message, (int)size, MPI_BYTE, other, DATA, MPI_COMM_WORLD);
}

static void receive_data(unsigned char *message, size_t size) {
    MPI_Recv(message, (int)size, MPI_BYTE, other, DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static double latency(const struct messages *messages, long count) {
    return relay(messages, count, rank, send_data, receive_data);
}

static void start_sends(const struct messages *messages, long lap, MPI_Request *requests) {
    for (int slot = 0; slot < messages->window; slot++) {
        stamp(messages, outgoing(messages, slot), lap * messages->window + slot);
        MPI_Isend(outgoing(messages, slot), (int)messages->size, MPI_BYTE, other, DATA,
                  MPI_COMM_WORLD, &requests[slot]);
    }
}

static void start_receives(const struct messages *messages, MPI_Request *requests) {
    for (int slot = 0; slot < messages->window; slot++)
        MPI_Irecv(incoming(messages, slot), (int)messages->size, MPI_BYTE, other, DATA,
                  MPI_COMM_WORLD, &requests[slot]);
}

/* Windows of messages from rank 0. Rank 1 reads each window, then asks for the next. */
static double one_way(const struct messages *messages, long count) {
    MPI_Request requests[WINDOW];
    double start = now();
    for (long lap = 0; lap < count; lap++) {
        if (rank == 0) {
            start_sends(messages, lap, requests);
            wait_for(messages->window, requests);
            await_other();
        } else {
            start_receives(messages, requests);
            wait_for(messages->window, requests);
            consume_window(messages, lap);
            signal_other();
        }
    }
    return (now() - start) / (count * messages->window);
}

/* Windows both ways at once. The messages of both directions count. */
static double both_ways(const struct messages *messages, long count) {
    MPI_Request requests[2 * WINDOW];
    double start = now();
    for (long lap = 0; lap < count; lap++) {
        start_receives(messages, requests);
        start_sends(messages, lap, requests + messages->window);
        wait_for(2 * messages->window, requests);
        consume_window(messages, lap);
    }
    return (now() - start) / (2 * count * messages->window);
}

/* A deep queue of 8-byte messages with distinct tags. The case's size is the depth. */
struct queue {
    int depth, *scattered;
    uint64_t *words;
    MPI_Request *requests;
};

/* Rank 0 posts every receive, and then times their matching with sends in scattered order. */
static double match_posted(const struct queue *queue) {
    if (rank == 1) {
        await_other();
        for (int at = 0; at < queue->depth; at++) {
            int entry = queue->scattered[at];
            MPI_Send(&queue->words[entry], 1, MPI_UINT64_T, other, FIRST_DEEP_TAG + entry,
                     MPI_COMM_WORLD);
        }
        return 0;
    }
    for (int entry = 0; entry < queue->depth; entry++)
        MPI_Irecv(&queue->words[entry], 1, MPI_UINT64_T, other, FIRST_DEEP_TAG + entry,
                  MPI_COMM_WORLD, &queue->requests[entry]);
    double start = now();
    signal_other();
    wait_for(queue->depth, queue->requests);
    return now() - start;
}

/* Rank 0 lets every message arrive, and then times receiving them in scattered order. */
static double match_unexpected(const struct queue *queue) {
    if (rank == 1) {
        for (int entry = 0; entry < queue->depth; entry++)
            MPI_Isend(&queue->words[entry], 1, MPI_UINT64_T, other, FIRST_DEEP_TAG + entry,
                      MPI_COMM_WORLD, &queue->requests[entry]);
        signal_other();
        wait_for(queue->depth, queue->requests);
        await_other();
        return 0;
    }
    await_other();
    double start = now();
    for (int at = 0; at < queue->depth; at++) {
        int entry = queue->scattered[at];
        MPI_Recv(&queue->words[entry], 1, MPI_UINT64_T, other, FIRST_DEEP_TAG + entry,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    double time = now() - start;
    signal_other();
    return time;
}

static double deep(int depth, long count, double (*match)(const struct queue *)) {
    struct queue queue = {depth, malloc(depth * sizeof(int)), malloc(depth * sizeof(uint64_t)),
                          malloc(depth * sizeof(MPI_Request))};
    if (!queue.scattered || !queue.words || !queue.requests)
        fail("out of memory");
    unsigned seed = 1;
    for (int at = 0; at < depth; at++) {
        int swap = rand_r(&seed) % (at + 1);
        queue.scattered[at] = at;
        queue.scattered[at] = queue.scattered[swap];
        queue.scattered[swap] = at;
    }
    double time = 0;
    for (long lap = 0; lap < count; lap++) {
        uint64_t first = 1 + lap * depth;
        for (int entry = 0; entry < depth; entry++)
            queue.words[entry] = rank == 1 ? first + entry : 0;
        time += match(&queue);
        for (int entry = 0; entry < depth; entry++)
            if (queue.words[entry] != first + entry)
                fail("a message matched the wrong receive");
    }
    free(queue.scattered);
    free(queue.words);
    free(queue.requests);
    return time / (count * depth);
}

static double posted(const struct messages *messages, long count) {
    return deep((int)messages->size, count, match_posted);
}

static double unexpected(const struct messages *messages, long count) {
    return deep((int)messages->size, count, match_unexpected);
}

static long agree(long value) {
    long first = rank == 0 ? value : 0;
    MPI_Allreduce(&first, &value, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    return value;
}

int main(int argc, char **argv) {
    static const struct pattern patterns[] = {
        {"latency", latency, 1, 3},        {"rate", one_way, WINDOW, 2},
        {"bandwidth", one_way, WINDOW, 2}, {"both", both_ways, WINDOW, 3},
        {"posted", posted, 0, 0},          {"unexpected", unexpected, 0, 0},
        {0},
    };
    int ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2)
        fail("it takes two ranks");
    other = 1 - rank;
    harness_main(&(struct program){rank, patterns, agree, NULL}, argc, argv);
    return MPI_Finalize();
}
