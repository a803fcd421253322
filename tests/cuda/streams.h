/* Cases of sends and receives in the order of a stream. */
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"

static void copy_on(CUstream stream, char *to, const char *from, size_t length) {
    CU(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, length, stream));
}

/* Rounds of produce, send, receive and consume go through one buffer, all queued before any runs,
 * while the program only waits for its stream. */
static void streams(void) {
    enum { ROUNDS = 6, SLOT = MIB + 4096 };
    struct buffer log = allocate(PLAIN, ROUNDS * SLOT), work = allocate(PLAIN, 2 * SLOT);
    struct buffer start = allocate(PINNED, 4096);
    volatile uint64_t *go = (uint64_t *)start.at;
    CUstream cuda_stream;
    halyard_stream stream;
    CU(cuStreamCreate(&cuda_stream, CU_STREAM_NON_BLOCKING));
    OK(halyard_stream_open(pair.endpoint, cuda_stream, &stream));
    FAILS(halyard_close(pair.endpoint), HALYARD_INVALID, "streams");
    halyard_tag tag = halyard_tag_of(0);
    halyard_selector selector = halyard_select(pair.other, tag);

    fill(log.at, log.length, pair.rank);
    *go = 0;
    CU(cuStreamWaitValue64(cuda_stream, (CUdeviceptr)go, 1, 0));
    for (size_t round = 0; round < ROUNDS; round++) {
        size_t length = SLOT >> round * 3;
        char *slot = log.at + round * SLOT;
        if (pair.rank == 0) {
            copy_on(cuda_stream, work.at, slot, length);
            OK(halyard_stream_send(stream, pair.other, tag, work.at, length));
        } else {
            OK(halyard_stream_receive(stream, &selector, work.at, SLOT));
            copy_on(cuda_stream, slot, work.at, length);
        }
    }
    CHECK(halyard_stream_finish(stream, 5 * MILLISECOND) == HALYARD_TIMED_OUT);

    /* A child that closes the stream disturbs nothing. */
    int status;
    const pid_t child = fork();
    if (child == 0)
        alarm(30), _exit(halyard_stream_close(stream));
    CHECK(waitpid(child, &status, 0) == child && status == 0);

    *go = 1;
    CU(cuStreamSynchronize(cuda_stream));
    OK(halyard_stream_finish(stream, HALYARD_FOREVER));
    for (size_t round = 0; round < ROUNDS; round++)
        CHECK(equals(log.at + round * SLOT, SLOT >> round * 3, pattern(0) + round * SLOT));

    fill(work.at, SLOT, 3 + pair.rank);
    OK(halyard_stream_exchange(stream, pair.other, tag, work.at, SLOT, &selector, work.at + SLOT,
                               SLOT));
    CU(cuStreamSynchronize(cuda_stream));
    EXPECT(work.at + SLOT, SLOT, 4 - pair.rank);

    /* The stream passes an operation that fails, and the failure is told once. */
    OK(halyard_stream_exchange(stream, pair.other, tag, work.at, 64, &selector, work.at + SLOT,
                               32));
    OK(halyard_stream_send(stream, 12345, tag, work.at, 8));
    CU(cuStreamSynchronize(cuda_stream));
    FAILS(halyard_stream_finish(stream, HALYARD_FOREVER), HALYARD_INVALID, "64 bytes");
    OK(halyard_stream_finish(stream, 0));
    OK(halyard_stream_close(stream));

    halyard_endpoint unlocked;
    const char *const settings[] = {"HALYARD_CLOSE_TIMEOUT=10ms", NULL};
    OK(halyard_open(NULL, &unlocked));
    FAILS(halyard_stream_open(unlocked, cuda_stream, &stream), HALYARD_INVALID, "several threads");
    OK(halyard_close(unlocked));

    /* Closing frees a stream whose message never comes. */
    halyard_endpoint hasty;
    OK(halyard_open(&(halyard_options){sizeof(halyard_options), settings, HALYARD_THREAD_SAFE},
                    &hasty));
    OK(halyard_stream_open(hasty, NULL, &stream));
    selector.source = HALYARD_ANY_PEER;
    OK(halyard_stream_receive(stream, &selector, work.at, 8));
    OK(halyard_stream_close(stream));
    CU(cuCtxSynchronize());
    OK(halyard_close(hasty));

    meet(pair);
    release(log);
    release(work);
    release(start);
}
