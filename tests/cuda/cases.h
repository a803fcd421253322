/* What the cases of the two-rank program share. `main.c` says how it is run. */
#pragma once

#include <unistd.h>

#include "../mpi/capi/check.h"
#include "../standin/standin.h"
#include "memory.h"

/* These are null on a real driver. */
#pragma weak standin_count
#pragma weak standin_fail
#pragma weak standin_run_kernel

static struct pair pair;

static inline uint64_t counter(const char *name) {
    char whole[64];
    uint64_t value;
    snprintf(whole, sizeof whole, "cuda.%s", name);
    OK(halyard_statistic(pair.endpoint, whole, &value));
    return value;
}

static inline halyard_request start_send(halyard_peer peer, unsigned tag, const void *from,
                                         size_t length) {
    halyard_request request;
    OK(halyard_start_send(pair.endpoint, peer, halyard_tag_of(tag), from, length, 0, NULL,
                          &request));
    return request;
}

static inline halyard_request start_receive(halyard_peer peer, unsigned tag, void *into,
                                            size_t room) {
    halyard_request request;
    halyard_selector selector = halyard_select(peer, halyard_tag_of(tag));
    OK(halyard_start_receive(pair.endpoint, &selector, into, room, NULL, &request));
    return request;
}

static inline halyard_status outcome(halyard_request request) {
    return halyard_wait(pair.endpoint, request, HALYARD_FOREVER, NULL);
}

static inline void await_message(unsigned tag) {
    halyard_selector selector = halyard_select(pair.other, halyard_tag_of(tag));
    OK(halyard_probe(pair.endpoint, &selector, HALYARD_FOREVER, NULL));
}

/* Rank 0 sends the pattern of `seed` from `at`, and rank 1 receives it there and checks it. */
static inline void pass(char *at, size_t length, unsigned seed) {
    if (pair.rank == 0) {
        fill(at, length, seed);
        OK(outcome(start_send(pair.other, seed, at, length)));
    } else {
        OK(outcome(start_receive(pair.other, seed, at, length)));
        EXPECT(at, length, seed);
    }
}

/* Waits inside Halyard, for a message that never comes. */
static inline void idle(halyard_timeout time) {
    halyard_selector never = halyard_select(HALYARD_ANY_PEER, halyard_tag_of(1ull << 40));
    CHECK(halyard_probe(pair.endpoint, &never, time, NULL) == HALYARD_TIMED_OUT);
}

/* The sizes around each of the default thresholds. */
static const size_t sizes[] = {
    0,       1,          3,    4,    8,        12,           16,           33,
    1024,    1025,       4096, 4101, 32 * KIB, 32 * KIB + 1, 64 * KIB + 1, 128 * KIB + 4,
    MIB + 1, 4 * MIB + 3};

/* Messages of the longer sizes, which start here in a buffer, lie in up to four chunks. */
#define NEAR_CHUNK_END (CHUNK - 512)
#define ROOM (8 * MIB)
