/* What every two-rank benchmark shares: its buffers, its payload checks, its timing and its orders.
 *
 * A program lists its patterns and calls `harness_main`. It then takes either of these arguments:
 *
 *     PATTERN SIZE [SECONDS]    measure one case and print the time of one message
 *     --serve SOCKET            measure the cases that halyard-compare asks for
 *
 * A served job sleeps between cases, so that many libraries can take turns within milliseconds.
 */
#ifndef HALYARD_BENCH_HARNESS_H
#define HALYARD_BENCH_HARNESS_H

#include <stddef.h>
#include <stdint.h>

enum { LINE = 64, WINDOW = 64, ARENA = 64 << 20 };

/* One case's messages: up to WINDOW distinct buffers each way, on the ordinary heap. */
struct messages {
    size_t size, stride;
    int window;
    unsigned char *outgoing, *incoming;
    /* Every outgoing message has the same body, which differs from case to case. */
    uint64_t seed, body_sum;
};

struct pattern {
    const char *name;
    /* Both ranks call it. It repeats the pattern `count` times, and on rank 0 returns the seconds
     * that one message took. */
    double (*run)(const struct messages *, long count);
    /* How many buffers each way it needs, where ARENA holds that many. */
    int window;
    /* The ranks, as bits, whose incoming buffers hold whole messages afterwards. */
    int receivers;
};

struct program {
    int rank;
    /* Ends with a null name. */
    const struct pattern *patterns;
    /* Returns rank 0's value on both ranks. */
    long (*agree)(long value);
    /* ARENA bytes for incoming messages, or null if the ordinary heap will do. */
    unsigned char *incoming;
};

int harness_main(const struct program *program, int argc, char **argv);

/* Seconds on a steady clock. */
double now(void);

_Noreturn void fail(const char *why);

static inline unsigned char *outgoing(const struct messages *messages, int slot) {
    return messages->outgoing + slot * messages->stride;
}

static inline unsigned char *incoming(const struct messages *messages, int slot) {
    return messages->incoming + slot * messages->stride;
}

/* Numbers a message, so that a stale or misplaced one shows. */
static inline void stamp(const struct messages *messages, unsigned char *message, uint64_t number) {
    if (messages->size >= sizeof number)
        *(uint64_t *)message = number;
    else
        *message = (unsigned char)number;
}

/* Reads a word of each cache line, as a program that used the message would, and checks them. */
static inline void consume(const struct messages *messages, const unsigned char *message,
                           uint64_t number) {
    uint64_t sum = 0;
    for (size_t at = LINE; at + sizeof sum <= messages->size; at += LINE)
        sum += *(const uint64_t *)(message + at);
    int numbered = messages->size >= sizeof number ? *(const uint64_t *)message == number
                                                   : *message == (unsigned char)number;
    if (!numbered || sum != messages->body_sum)
        fail("a message arrived with the wrong bytes");
}

/* The same for a whole window of messages, the `lap`th. */
static inline void consume_window(const struct messages *messages, long lap) {
    for (int slot = 0; slot < messages->window; slot++)
        consume(messages, incoming(messages, slot), lap * messages->window + slot);
}

/* Half a round trip. Each rank sends on the bytes that it has just received and read. */
static inline double relay(const struct messages *messages, long count, int rank,
                           void (*send)(const unsigned char *, size_t),
                           void (*receive)(unsigned char *, size_t)) {
    unsigned char *held = outgoing(messages, 0), *spare = incoming(messages, 0);
    double start = now();
    for (long lap = 0; lap < count; lap++) {
        if (rank == 0) {
            stamp(messages, held, lap);
            send(held, messages->size);
        }
        receive(spare, messages->size);
        consume(messages, spare, lap);
        if (rank == 0) {
            unsigned char *received = spare;
            spare = held;
            held = received;
        } else {
            send(spare, messages->size);
        }
    }
    return (now() - start) / (2 * count);
}

#endif
