/* Messages between every pair of host and GPU buffers, before and after their receives. */
#include "pair.h"

#include <cuda.h>

enum { ROOM = 3 << 20 };

static unsigned char expected[ROOM], seen[ROOM];

/* Either pointer may be to either kind of memory. */
static void copy(void *to, const void *from, size_t length) {
    MUST(!cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, length, NULL) && !cuCtxSynchronize());
}

static void pass(void *buffer, uint32_t length, int early) {
    static int number;
    psm2_mq_req_t request;
    psm2_mq_status_t status;
    memset(expected, ++number, length);
    if (rank == 0) {
        copy(buffer, expected, length);
        if (!early)
            swap(0);
        OK(psm2_mq_isend(mq, peers[1], 0, number, buffer, length, NULL, &request));
    } else {
        while (early && psm2_mq_iprobe(mq, number, ALL_BITS, NULL) != PSM2_OK)
            ;
        OK(psm2_mq_irecv(mq, number, ALL_BITS, 0, buffer, ROOM, NULL, &request));
        if (!early)
            swap(0);
    }
    OK(psm2_mq_wait(&request, &status));
    copy(seen, buffer, length);
    MUST(status.error_code == PSM2_OK && status.nbytes == length && !memcmp(seen, expected, length));
}

int main(void) {
    static const uint32_t lengths[] = {8, 3000, 100000, ROOM};
    CUcontext context;
    CUdeviceptr device;
    fork_ranks();
    MUST(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    MUST(!cuMemAlloc(&device, ROOM));
    void *buffers[] = {malloc(ROOM), (void *)device};
    open_endpoint();
    connect_ranks();
    for (int kinds = 0; kinds < 4; kinds++)
        for (int at = 0; at < 2 * COUNT(lengths); at++)
            pass(buffers[kinds >> rank & 1], lengths[at / 2], at % 2);
    return end_pair();
}
