/* Every rank exchanges a message of the given length with every other, and puts to the next. */
#include "../mpi/capi/check.h"

static size_t rank, ranks;
static halyard_job job;

/* A rank that fails says why, and ends the job. */
#undef OK
#define OK(call) (void)((call) == HALYARD_OK || halyard_job_abort(job, 1, halyard_last_error()))

static unsigned char byte_at(size_t from, size_t to, size_t at) {
    return from * 7 + to * 13 + at + (at >> 8);
}

static void exchange(halyard_endpoint endpoint, const halyard_peer *peers, size_t length) {
    unsigned char *out = malloc(ranks * length), *in = calloc(ranks, length);
    CHECK(out && in);
    for (size_t step = 0; step < ranks; step++) {
        size_t other = (rank + step) % ranks;
        halyard_selector selector = halyard_select(peers[other], halyard_tag_of(1));
        halyard_request request;
        for (size_t at = 0; at < length; at++)
            out[other * length + at] = byte_at(rank, other, at);
        OK(halyard_start_receive(endpoint, &selector, in + other * length, length, NULL, &request));
        OK(halyard_start_send(endpoint, peers[other], selector.tag, out + other * length, length, 0,
                              NULL, &request));
    }
    for (size_t left = 2 * ranks, count; left > 0; left -= count) {
        halyard_message result = {.size = sizeof result};
        OK(halyard_wait_any(endpoint, HALYARD_FOREVER, &result, 1, &count));
        OK(result.status);
    }
    for (size_t at = 0; at < ranks * length; at++)
        CHECK(in[at] == byte_at(at / length, rank, at % length));
    OK(halyard_flush(endpoint, HALYARD_FOREVER));
    free(out);
    free(in);
}

/* Once to memory that peers can map, and once to memory that they cannot. */
static void put_to_next(halyard_endpoint endpoint, halyard_peer next, int mappable) {
    uint64_t own = 0, *word = &own, value = rank + 1;
    halyard_region region;
    halyard_context context;
    halyard_remote remote;
    halyard_key *keys = calloc(ranks, sizeof *keys);
    OK(mappable ? halyard_allocate(endpoint, sizeof own, NULL, &region, (void **)&word)
                : halyard_register(endpoint, word, sizeof own, NULL, &region));
    OK(halyard_key_of(region, &keys[rank]));
    OK(halyard_job_all_gather(job, &keys[rank], sizeof *keys, keys));
    OK(halyard_context_open(endpoint, &context));
    OK(halyard_attach(context, next, &keys[(rank + 1) % ranks], &remote));
    OK(halyard_put(context, remote, 0, &value, sizeof value));
    OK(halyard_quiet(context, next));
    OK(halyard_job_barrier(job));
    CHECK(*word == (rank + ranks - 1) % ranks + 1);
    OK(halyard_detach(remote));
    OK(halyard_context_close(context));
    OK(halyard_deregister(region));
    free(keys);
}

int main(int argc, char **argv) {
    halyard_endpoint endpoint;
    CHECK(argc == 2 && halyard_job_join(&job, &rank, &ranks) == HALYARD_OK);
    halyard_address *addresses = calloc(ranks, sizeof *addresses);
    halyard_peer *peers = calloc(ranks, sizeof *peers);
    OK(halyard_open(NULL, &endpoint));
    OK(halyard_address_of(endpoint, HALYARD_SELF, &addresses[rank]));
    OK(halyard_job_all_gather(job, &addresses[rank], sizeof *addresses, addresses));
    for (size_t other = 0; other < ranks; other++)
        OK(halyard_add_peer(endpoint, &addresses[other], &peers[other]));
    exchange(endpoint, peers, strtoul(argv[1], NULL, 0));
    for (int mappable = 0; mappable < 2; mappable++)
        put_to_next(endpoint, peers[(rank + 1) % ranks], mappable);
    OK(halyard_close(endpoint));
    OK(halyard_job_leave(job));
    free(addresses);
    free(peers);
    puts("passed");
}
