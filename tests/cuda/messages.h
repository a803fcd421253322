/* Cases in which all goes well. */
#include <pthread.h>

#include "cases.h"

/* Every pair of kinds at every size, aligned and not, expected and not. */
static void pairs(void) {
    enum { GUARD = 8 };
    struct buffer buffers[KINDS];
    for (enum kind kind = 0; kind < KINDS; kind++)
        buffers[kind] = allocate(kind, ROOM);
    unsigned seed = 0;
    for (size_t size = 0; size < COUNT(sizes); size++) {
        for (enum kind from = 0; from < KINDS; from++) {
            for (enum kind to = 0; to < KINDS; to++, seed++) {
                size_t length = sizes[size], shift = (seed + pair.rank) % 3 == 0;
                char *at = buffers[pair.rank ? to : from].at + NEAR_CHUNK_END + shift;
                if (pair.rank == 0) {
                    pass(at, length, seed);
                    continue;
                }
                fill(at - GUARD, GUARD, 1);
                fill(at + length, GUARD, 2);
                if (seed % 2)
                    await_message(seed);
                OK(outcome(start_receive(pair.other, seed, at, length + GUARD)));
                MUST(equals(at, length, pattern(seed)), "%zu bytes from kind %d to %d", length,
                     from, to);
                EXPECT(at - GUARD, GUARD, 1);
                EXPECT(at + length, GUARD, 2);
            }
        }
        meet(pair);
    }
    for (enum kind kind = 0; kind < KINDS; kind++)
        release(buffers[kind]);
}

/* Messages of one size between plain allocations, for a run that looks at which path they took. */
static void repeat(size_t length) {
    struct buffer buffer = allocate(PLAIN, ROOM);
    for (unsigned seed = 0; seed < 4; seed++)
        pass(buffer.at + NEAR_CHUNK_END, length, seed);
    meet(pair);
    release(buffer);
}

static void brief(void) { repeat(1000); }
static void medium(void) { repeat(MIB); }
static void huge(void) { repeat(5 * MIB); }

/* A few of the pairs, for a slow machine. */
static void few_pairs(void) {
    const enum kind kinds[][2] = {
        {PLAIN, PLAIN}, {HOST, POOL}, {PLAIN, HOST}, {MANAGED, PLAIN}, {PLAIN, MANAGED}};
    for (unsigned seed = 0; seed < COUNT(kinds); seed++) {
        struct buffer buffer = allocate(kinds[seed][pair.rank], MIB);
        pass(buffer.at + 1, 100, seed);
        pass(buffer.at + 1, 300 * KIB, seed);
        meet(pair);
        release(buffer);
    }
}

static void chunks(void) {
    struct buffer buffer = allocate(CHUNKS, ROOM);
    for (unsigned seed = 0; seed < 2; seed++)
        pass(buffer.at + NEAR_CHUNK_END + 1, 2 * CHUNK + 77, seed);
    meet(pair);
    release(buffer);
}

/* Both ranks have many messages in flight under one tag, from and to a mix of memory. */
static void crowd(void) {
    enum { MESSAGES = 48, LONGEST = 600 * KIB };
    struct buffer buffers[] = {allocate(PLAIN, 2 * MESSAGES * LONGEST),
                               allocate(HOST, 2 * MESSAGES * LONGEST)};
    halyard_request requests[2 * MESSAGES];
    char *places[2 * MESSAGES];
    size_t lengths[MESSAGES];
    for (unsigned round = 0; round < 3; round++) {
        for (unsigned index = 0; index < 2 * MESSAGES; index++)
            places[index] = buffers[(index * 7 + round) % 5 == 0].at + index * LONGEST;
        for (unsigned index = 0; index < MESSAGES; index++) {
            lengths[index] = (LONGEST >> (index * 5 + round) % 17) - index % 3;
            fill(places[index], lengths[index], index + round);
        }
        for (unsigned index = 0; index < MESSAGES; index++)
            requests[index] = start_send(pair.other, 0, places[index], lengths[index]);
        for (unsigned index = MESSAGES; index < 2 * MESSAGES; index++)
            requests[index] = start_receive(pair.other, 0, places[index], LONGEST);
        for (unsigned index = 0; index < 2 * MESSAGES; index++)
            OK(outcome(requests[index]));
        for (unsigned index = 0; index < MESSAGES; index++)
            EXPECT(places[MESSAGES + index], lengths[index], index + round);
        meet(pair);
    }
    release(buffers[0]);
    release(buffers[1]);
}

static void to_self(void) {
    for (enum kind kind = PLAIN; kind < KINDS; kind++) {
        struct buffer from = allocate(kind, ROOM), to = allocate(kind % 2 ? HOST : PLAIN, ROOM);
        for (unsigned size = 0; size < COUNT(sizes); size += 2) {
            fill(from.at, sizes[size], size);
            halyard_request send = start_send(HALYARD_SELF, 0, from.at, sizes[size]);
            OK(outcome(start_receive(HALYARD_SELF, 0, to.at, ROOM)));
            OK(outcome(send));
            EXPECT(to.at, sizes[size], size);
        }
        release(from);
        release(to);
    }
}

static void send_by_every_call(char *gpu, char *host) {
    halyard_tag tag = halyard_tag_of(0);
    halyard_status status;
    fill(gpu, ROOM, 5);
    while ((status = halyard_inject(pair.endpoint, pair.other, tag, gpu, 4096)) == HALYARD_BUSY)
        OK(halyard_progress(pair.endpoint));
    OK(status);
    for (size_t length = 0; length < 100; length += 24)
        OK(halyard_send(pair.endpoint, pair.other, tag, gpu, length, HALYARD_SYNCHRONOUS));
    for (size_t length = 100; length < ROOM; length *= 40)
        for (int twice = 0; twice < 2; twice++)
            OK(halyard_send(pair.endpoint, pair.other, tag, gpu, length, 0));
    memcpy(host, pattern(5) + 10, 90);
    struct iovec parts[] = {{gpu, 10}, {host, 90}, {gpu, 0}, {gpu + 100, 200000}};
    OK(halyard_send_vector(pair.endpoint, pair.other, tag, parts, COUNT(parts), 0));

    halyard_request unwanted = start_send(pair.other, 1, gpu, MIB);
    OK(halyard_cancel(pair.endpoint, unwanted));
    CHECK(outcome(unwanted) == HALYARD_CANCELLED);
}

static void receive_by_every_call(char *gpu, char *host) {
    halyard_selector selector = halyard_select(pair.other, halyard_tag_of(0));
    OK(halyard_receive(pair.endpoint, &selector, gpu, ROOM, HALYARD_FOREVER, NULL));
    EXPECT(gpu, 4096, 5);
    for (size_t length = 0; length < 100; length += 24) {
        OK(outcome(start_receive(pair.other, 0, gpu + 1, length)));
        EXPECT(gpu + 1, length, 5);
    }
    for (size_t length = 100; length < ROOM; length *= 40) {
        fill(gpu, length, 6);
        CHECK(outcome(start_receive(pair.other, 0, gpu, length / 2)) == HALYARD_TRUNCATED);
        EXPECT(gpu, length / 2, 5);
        CHECK(equals(gpu + length / 2, length / 2, pattern(6) + length / 2));
        halyard_claim claim;
        halyard_request request;
        OK(halyard_probe_and_claim(pair.endpoint, &selector, HALYARD_FOREVER, NULL, &claim));
        OK(halyard_start_receive_claimed(pair.endpoint, claim, gpu, length, NULL, &request));
        OK(outcome(request));
        EXPECT(gpu, length, 5);
    }
    fill(gpu, MIB, 6);
    struct iovec parts[] = {{gpu, 70000}, {host, 5}, {gpu + 70005, MIB}};
    OK(halyard_receive_vector(pair.endpoint, &selector, parts, 3, HALYARD_FOREVER, NULL));
    copy(gpu + 70000, host, 5);
    EXPECT(gpu, 200100, 5);

    halyard_request unwanted = start_receive(pair.other, 2, gpu, MIB);
    OK(halyard_cancel(pair.endpoint, unwanted));
    CHECK(outcome(unwanted) == HALYARD_CANCELLED);
}

/* Injected, synchronous, truncated, claimed, vectored and cancelled messages. */
static void calls(void) {
    struct buffer gpu = allocate(PLAIN, ROOM);
    char host[100];
    (pair.rank ? receive_by_every_call : send_by_every_call)(gpu.at, host);
    meet(pair);
    release(gpu);
}

static void *transfer_without_context(void *given) {
    struct buffer *buffer = given;
    for (size_t length = 8; length <= MIB; length *= 32) {
        OK(outcome(pair.rank ? start_receive(pair.other, 0, buffer->at, length)
                             : start_send(pair.other, 0, buffer->at, length)));
        CUcontext context;
        CU(cuCtxGetCurrent(&context));
        CHECK(context == NULL);
    }
    return NULL;
}

/* A thread with no context, and then one whose context is not the buffer's. */
static void contexts(void) {
    for (enum kind kind = PLAIN; kind < KINDS; kind++) {
        struct buffer buffer = allocate(kind, MIB);
        fill(buffer.at, MIB, kind + pair.rank);
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, transfer_without_context, &buffer) == 0);
        CHECK(pthread_join(thread, NULL) == 0);
        EXPECT(buffer.at, 256 * KIB, kind);
        meet(pair);
        release(buffer);
    }
    CUcontext first, second, now;
    struct buffer buffers[2] = {allocate(PLAIN, MIB)};
    CU(cuCtxGetCurrent(&first));
    CU(cuCtxCreate(&second, NULL, 0, 0));
    CU(cuMemAlloc((CUdeviceptr *)&buffers[1].at, MIB));
    CU(cuCtxPopCurrent(NULL));
    for (unsigned seed = 0; seed < 12; seed++) {
        pass(buffers[seed >> pair.rank & 1].at, MIB >> seed / 4 * 8, seed);
        CU(cuCtxGetCurrent(&now));
        CHECK(now == first);
    }
    meet(pair);
    /* Halyard must neither use nor release what went with it. */
    CU(cuCtxDestroy(second));
    pass(buffers[0].at, MIB, 0);
    idle(150 * MILLISECOND);
    meet(pair);
    release(buffers[0]);
}

/* Each message comes from a new allocation, often at the address of the last. */
static void reuse(void) {
    for (unsigned seed = 0; seed < 36; seed++) {
        size_t length = seed % 3 ? 5 * MIB + seed * KIB : 512;
        struct buffer buffer = allocate(seed % 4 == 3 ? CHUNKS : PLAIN, length);
        for (unsigned again = 0; again < (seed % 3 ? 1 : 3); again++)
            pass(buffer.at, length, seed + again);
        release(buffer);
        const char *cap = getenv("HALYARD_CUDA_IPC_CACHE_BYTES");
        /* Another thread does the closing, and may be late. Without a call, no more is begun. */
        for (int naps = 0; standin_count && cap && standin_count("imported_bytes") > atol(cap);) {
            CHECK(naps++ < 30000);
            usleep(1000);
        }
    }
    meet(pair);
}

/* What the sender has freed goes back while the receiver merely waits. */
static void sweep(void) {
    huge();
    chunks();
    CHECK(counter("ipc_opens") > 0 || pair.rank == 0);
    while (counter("ipc_closes") < counter("ipc_opens") ||
           (standin_count && standin_count("imported_bytes") > 0))
        idle(20 * MILLISECOND);
    meet(pair);
}
