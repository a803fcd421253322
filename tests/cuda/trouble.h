/* Cases in which something is in the way. */
#include "cases.h"

/* Ends when its word is set, or traps after ten seconds. */
static const char waiting_kernel[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".visible .entry wait(.param .u64 word) {\n"
    "  .reg .pred p; .reg .u32 seen; .reg .u64 at, start, now;\n"
    "  ld.param.u64 at, [word]; mov.u64 start, %globaltimer;\n"
    "again:\n"
    "  nanosleep.u32 20000; mov.u64 now, %globaltimer; sub.u64 now, now, start;\n"
    "  setp.gt.u64 p, now, 10000000000; @p trap;\n"
    "  ld.volatile.global.u32 seen, [at]; setp.eq.u32 p, seen, 0; @p bra again;\n"
    "  ret; }\n";

#pragma weak cuLaunchKernel
#pragma weak cuModuleGetFunction
#pragma weak cuModuleLoadData

/* Fills every multiprocessor with a kernel that waits for the word. */
static void occupy_gpu(char *word) {
    if (standin_run_kernel)
        return standin_run_kernel(true);
    CUmodule module;
    CUfunction kernel;
    CUstream stream;
    CUdevice device;
    int count;
    CU(cuModuleLoadData(&module, waiting_kernel));
    CU(cuModuleGetFunction(&kernel, module, "wait"));
    CU(cuCtxGetDevice(&device));
    CU(cuDeviceGetAttribute(&count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CU(cuLaunchKernel(kernel, 2 * count, 1, 1, 1024, 1, 1, 0, stream, (void *[]){&word}, NULL));
}

/* Rank 1's kernel holds the whole GPU until the last message has come. The others use memory that
 * IPC cannot share, and meanwhile it is time to close any earlier import. */
static void full_gpu(void) {
    struct buffer word = allocate(PLAIN, 4), data = allocate(pair.rank ? PLAIN : POOL, ROOM);
    copy(word.at, &(uint32_t){pair.rank == 0}, 4);
    if (pair.rank == 1)
        occupy_gpu(word.at);
    meet(pair);
    for (unsigned size = 0; size < COUNT(sizes); size++) {
        if (pair.rank == 0) {
            pass(data.at, sizes[size], size);
        } else {
            OK(outcome(start_receive(pair.other, size, data.at, ROOM)));
            EXPECT(data.at, sizes[size], size);
        }
        idle(10 * MILLISECOND);
    }
    OK(outcome(pair.rank ? start_receive(pair.other, 0, word.at, 4)
                         : start_send(pair.other, 0, word.at, 4)));
    if (standin_run_kernel)
        standin_run_kernel(false);
    CU(cuCtxSynchronize());
    meet(pair);
    release(word);
    release(data);
}

/* Rank 1 borrows all of a small pool and then makes no calls. Rank 0 can still send elsewhere. */
static void stalled_peer(void) {
    struct buffer gpu = allocate(POOL, ROOM), host = allocate(HOST, ROOM);
    pass(gpu.at, MIB, 0);
    meet(pair);
    halyard_request slow;
    if (pair.rank == 0) {
        uint64_t before = counter("shared_bytes");
        slow = start_send(pair.other, 1, gpu.at, MIB);
        OK(halyard_job_barrier(pair.job));
        while (counter("shared_bytes") == before)
            idle(MILLISECOND);
        halyard_request send = start_send(HALYARD_SELF, 2, gpu.at, MIB);
        OK(outcome(start_receive(HALYARD_SELF, 2, host.at, MIB)));
        OK(outcome(send));
    } else {
        await_message(1);
        slow = start_receive(pair.other, 1, host.at, MIB);
        OK(halyard_job_barrier(pair.job));
    }
    OK(halyard_job_barrier(pair.job));
    OK(outcome(slow));
    EXPECT(host.at, MIB, 0);
    meet(pair);
    release(gpu);
    release(host);
}

/* The driver pins what the first short message needs, and then refuses the bounce buffers. */
static void unpinned_pool(void) {
    brief();
    standin_fail("cuMemHostRegister_v2", 0, 1);
    medium();
}

static void overrun(void) {
    halyard_tag tag = halyard_tag_of(0);
    halyard_selector selector = halyard_select(pair.other, tag);
    const char *why = "pass the end of their GPU allocation";
    for (enum kind kind = PLAIN; kind <= CHUNKS; kind++) {
        struct buffer buffer = allocate(kind, CHUNK);
        char *last = buffer.at + CHUNK - 8;
        size_t length = kind == CHUNKS ? 1024 * MIB : 9;
        FAILS(halyard_send(pair.endpoint, pair.other, tag, last, length, 0), HALYARD_INVALID, why);
        FAILS(halyard_receive(pair.endpoint, &selector, last, length, 0, NULL), HALYARD_INVALID,
              why);
        release(buffer);
    }
}

/* A copy that fails ends its own message with an error, and the next message is whole. */
static void failed_copies(void) {
    struct buffer buffer = allocate(POOL, ROOM);
    pass(buffer.at, MIB, 0);
    for (size_t length = 100; length < ROOM; length *= 200) {
        for (size_t failing = 0; failing < 2; failing++) {
            meet(pair);
            if (pair.rank == failing)
                standin_fail("cuMemcpyAsync", length > MIB, 1000);
            if (pair.rank == 0 && failing == 0)
                FAILS(outcome(start_send(pair.other, 0, buffer.at, length)), HALYARD_SYSTEM,
                      "cannot read a message from its GPU: cuMemcpyAsync gave CUDA_ERROR_UNKNOWN");
            else if (pair.rank == 0)
                OK(outcome(start_send(pair.other, 0, buffer.at, length)));
            else
                FAILS(outcome(start_receive(pair.other, 0, buffer.at, length)), HALYARD_SYSTEM,
                      failing ? "cannot write a message to its GPU" : "could not read the message");
            standin_fail("cuMemcpyAsync", 0, 0);
            pass(buffer.at, length, length);
        }
    }
    meet(pair);
    release(buffer);
}

/* Rank 0 gives up on rank 1 in the middle of messages in both directions. Each ends, and no copy
 * outlives its message: the stand-in aborts if one finds its memory gone. */
static void lost_peer(void) {
    enum { MESSAGES = 6 };
    struct buffer buffers[MESSAGES];
    halyard_request requests[MESSAGES];
    medium();
    for (unsigned index = 0; index < MESSAGES; index++)
        buffers[index] = allocate(index < 2 ? CHUNKS : UNSHARED, 2 * ROOM);
    for (unsigned index = 0; index < MESSAGES; index++)
        requests[index] = (index + pair.rank) % 2
                              ? start_receive(pair.other, 0, buffers[index].at, 2 * ROOM)
                              : start_send(pair.other, 0, buffers[index].at, 2 * ROOM);
    OK(halyard_job_barrier(pair.job));
    for (uint64_t before = counter("bounce_bytes");
         !pair.rank && counter("bounce_bytes") == before;)
        OK(halyard_progress(pair.endpoint));
    if (pair.rank == 0)
        OK(halyard_remove_peer(pair.endpoint, pair.other));
    unsigned lost = 0;
    for (unsigned index = 0; index < MESSAGES; index++) {
        halyard_status status = outcome(requests[index]);
        CHECK(status == HALYARD_OK || status == HALYARD_PEER_LOST);
        lost += status == HALYARD_PEER_LOST;
        release(buffers[index]);
    }
    CHECK(lost > 0);
    to_self();
}
