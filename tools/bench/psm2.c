/* The one PSM2 benchmark that runs on Halyard's library and on the real one. harness.h has its
 * arguments, and its patterns are those of mpi.c. */
#include "../../tests/psm2/pair.h"

#include "harness.h"

enum { SIGNAL, DATA };

static void give(uint64_t tag, const void *bytes, size_t size) {
    OK(psm2_mq_send(mq, peers[!rank], 0, tag, bytes, size));
}

static void take(uint64_t tag, void *bytes, size_t size) {
    psm2_mq_req_t request;
    OK(psm2_mq_irecv(mq, tag, ALL_BITS, 0, bytes, size, NULL, &request));
    OK(psm2_mq_wait(&request, NULL));
}

static void give_data(const unsigned char *message, size_t size) {
    give(DATA, message, size);
}

static void take_data(unsigned char *message, size_t size) {
    take(DATA, message, size);
}

static double latency(const struct messages *messages, long laps) {
    return relay(messages, laps, rank, give_data, take_data);
}

static double stream(const struct messages *messages, long laps) {
    psm2_mq_req_t requests[WINDOW];
    int window = messages->window;
    double start = now();
    for (long lap = 0; lap < laps; lap++) {
        for (int slot = 0; slot < window && rank == 0; slot++) {
            unsigned char *message = outgoing(messages, slot);
            stamp(messages, message, lap * window + slot);
            OK(psm2_mq_isend(mq, peers[1], 0, DATA, message, messages->size, NULL, &requests[slot]));
        }
        for (int slot = 0; slot < window && rank == 1; slot++)
            OK(psm2_mq_irecv(mq, DATA, ALL_BITS, 0, incoming(messages, slot), messages->size, NULL,
                             &requests[slot]));
        for (int slot = 0; slot < window; slot++)
            OK(psm2_mq_wait(&requests[slot], NULL));
        if (rank == 0) {
            take(SIGNAL, NULL, 0);
        } else {
            consume_window(messages, lap);
            give(SIGNAL, NULL, 0);
        }
    }
    return (now() - start) / laps / window;
}

static long share_first(long value) {
    long theirs;
    give(SIGNAL, &value, sizeof value);
    take(SIGNAL, &theirs, sizeof theirs);
    return rank == 0 ? value : theirs;
}

int main(int argc, char **argv) {
    static const struct pattern patterns[] = {
        {"latency", latency, 1, 3}, {"rate", stream, WINDOW, 2}, {"bandwidth", stream, WINDOW, 2}, {0}};
    start_pair();
    harness_main(&(struct program){.rank = rank, .patterns = patterns, .agree = share_first}, argc, argv);
    return end_pair();
}
