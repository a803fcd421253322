/* What the C API's test programs share: checks, and two ranks that know each other. */
#pragma once

#include <halyard.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MILLISECOND ((halyard_timeout)1000000)

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: not so: %s (last error: %s)\n", __FILE__, __LINE__,            \
                    #condition, halyard_last_error());                                             \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define OK(call) CHECK((call) == HALYARD_OK)
/* The call returns `status`, with `text` in its detail. */
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(halyard_last_error(), text))

struct pair {
    halyard_job job;
    size_t rank;
    halyard_endpoint endpoint;
    halyard_peer other;
};

static inline struct pair pair_up(uint64_t flags) {
    struct pair pair;
    size_t ranks;
    halyard_address addresses[2];
    OK(halyard_job_join(&pair.job, &pair.rank, &ranks));
    CHECK(ranks == 2);
    OK(halyard_open(&(halyard_options){sizeof(halyard_options), NULL, flags}, &pair.endpoint));
    OK(halyard_address_of(pair.endpoint, HALYARD_SELF, &addresses[pair.rank]));
    OK(halyard_job_all_gather(pair.job, &addresses[pair.rank], sizeof *addresses, addresses));
    OK(halyard_add_peer(pair.endpoint, &addresses[1 - pair.rank], &pair.other));
    return pair;
}

/* A barrier in which the endpoint makes progress. */
static inline void meet(struct pair pair) {
    halyard_selector selector = halyard_select(pair.other, halyard_tag_of(UINT64_MAX));
    OK(halyard_send(pair.endpoint, pair.other, selector.tag, NULL, 0, 0));
    OK(halyard_receive(pair.endpoint, &selector, NULL, 0, HALYARD_FOREVER, NULL));
    OK(halyard_flush(pair.endpoint, HALYARD_FOREVER));
}
