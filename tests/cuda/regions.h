/* Cases of puts, gets and atomics. */
#include "cases.h"

struct window {
    halyard_region region;
    halyard_context context;
    /* The other rank's region, and our own. */
    halyard_remote remote, own;
};

static struct window open_window(halyard_region region) {
    struct window window = {.region = region};
    halyard_key keys[2];
    OK(halyard_key_of(region, &keys[pair.rank]));
    OK(halyard_job_all_gather(pair.job, &keys[pair.rank], sizeof *keys, keys));
    OK(halyard_context_open(pair.endpoint, &window.context));
    OK(halyard_attach(window.context, pair.other, &keys[1 - pair.rank], &window.remote));
    OK(halyard_attach(window.context, HALYARD_SELF, &keys[pair.rank], &window.own));
    return window;
}

static struct window window_over(struct buffer buffer) {
    halyard_region region;
    OK(halyard_register(pair.endpoint, buffer.at, buffer.length, NULL, &region));
    return open_window(region);
}

/* Once both have deregistered, an operation is refused, even if its memory is still imported. */
static void close_window(struct window window, char *local) {
    OK(halyard_job_barrier(pair.job));
    OK(halyard_deregister(window.region));
    OK(halyard_job_barrier(pair.job));
    CHECK(halyard_get(window.context, window.remote, 0, local, MIB) == HALYARD_ACCESS);
    OK(halyard_detach(window.remote));
    OK(halyard_detach(window.own));
    OK(halyard_context_close(window.context));
    OK(halyard_job_barrier(pair.job));
}

/* Each rank puts to a region and gets it back, while the owner of `theirs` only looks on. */
static void put_and_get(struct window window, halyard_remote remote, char *theirs, char *local) {
    static const size_t lengths[] = {1, 8, 4096, 4097, 70001, 2 * MIB + 600};
    static unsigned seed;
    for (const size_t *length = lengths; length < lengths + COUNT(lengths); length++, seed++) {
        size_t offset = NEAR_CHUNK_END + *length % 2;
        fill(local, *length, seed);
        OK(halyard_start_put(window.context, remote, offset, local, *length, NULL));
        OK(halyard_quiet(window.context, HALYARD_ANY_PEER));
        OK(halyard_job_barrier(pair.job));
        EXPECT(theirs + offset, *length, seed);
        fill(local, *length + 1, seed + 1);
        OK(halyard_get(window.context, remote, offset, local + 1, *length));
        EXPECT(local + 1, *length, seed);
        OK(halyard_job_barrier(pair.job));
    }
}

/* Regions of every kind, and one that peers map, from local memory of three. */
static void regions(void) {
    struct buffer locals[] = {allocate(PLAIN, ROOM), allocate(HOST, ROOM),
                              allocate(UNSHARED, ROOM)};
    for (enum kind kind = 0; kind <= KINDS; kind++) {
        struct buffer memory = {0};
        halyard_region mapped;
        if (kind < KINDS)
            memory = allocate(kind, ROOM);
        else
            OK(halyard_allocate(pair.endpoint, ROOM, NULL, &mapped, (void **)&memory.at));
        struct window window = kind < KINDS ? window_over(memory) : open_window(mapped);
        for (size_t local = 0; local < COUNT(locals); local++)
            put_and_get(window, window.remote, memory.at, locals[local].at);
        put_and_get(window, window.own, memory.at, locals[kind % 2].at);
        CHECK(halyard_put(window.context, window.remote, ROOM - 5000, locals[0].at, 5001) !=
              HALYARD_OK);
        close_window(window, locals[0].at);
        if (kind < KINDS)
            release(memory);
    }
    for (size_t local = 0; local < COUNT(locals); local++)
        release(locals[local]);
}

/* Both ranks add to words on rank 0's GPU, and a signal there follows its data. */
static void atomics(void) {
    enum { ADDS = 100, SIGNAL = 16, DATA = 64 };
    struct buffer memory = allocate(PLAIN, 2 * MIB), local = allocate(PLAIN, MIB);
    copy(memory.at, (char[DATA]){0}, DATA);
    struct window window = window_over(memory);
    halyard_remote first = pair.rank ? window.remote : window.own;
    for (int add = 0; add < ADDS; add++) {
        OK(halyard_atomic64(window.context, first, 0, HALYARD_ADD, 1ull << 31, 0, NULL));
        OK(halyard_atomic32(window.context, first, 12, HALYARD_ADD, 1, 0, &(uint32_t){0}));
    }
    fill(local.at, MIB, pair.rank);
    halyard_signal signal = {sizeof signal, window.remote, SIGNAL, 7, HALYARD_SWAP, 0};
    OK(halyard_put_signal(window.context, window.remote, DATA, local.at, MIB, &signal));
    for (uint64_t seen = 0; seen != 7;)
        OK(halyard_atomic64(window.context, window.own, SIGNAL, HALYARD_LOAD, 0, 0, &seen));
    EXPECT(memory.at + DATA, MIB, 1 - pair.rank);
    uint64_t sums[] = {(uint64_t)ADDS << 32, (uint64_t)ADDS << 33};
    CHECK(pair.rank == 1 || equals(memory.at, sizeof sums, (char *)sums));
    close_window(window, local.at);
    release(memory);
    release(local);
}
