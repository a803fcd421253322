/* Buffers of every kind of memory, for programs that run on a GPU and on the stand-in alike. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define CHUNK (2 * MIB)

#define MUST(condition, ...)                                                                       \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: ", __FILE__, __LINE__);                                        \
            fprintf(stderr, __VA_ARGS__);                                                          \
            fputc('\n', stderr);                                                                   \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define CU(call)                                                                                   \
    do {                                                                                           \
        CUresult code = (call);                                                                    \
        MUST(code == CUDA_SUCCESS, "%s gave %d", #call, code);                                     \
    } while (0)

/* CHUNKS and UNSHARED are virtual memory, of which only the first can be exported. */
enum kind { HOST, PINNED, PLAIN, POOL, CHUNKS, UNSHARED, MANAGED, KINDS };

struct buffer {
    char *at;
    size_t length;
    enum kind kind;
};

/* The test's own copies use it, since the default stream would wait for its kernels. */
static CUstream own_stream;

/* Makes the primary context of this rank's GPU current. */
static inline void use_gpu(int rank) {
    int count;
    CUcontext context;
    CU(cuInit(0));
    CU(cuDeviceGetCount(&count));
    CU(cuDevicePrimaryCtxRetain(&context, rank % count));
    CU(cuCtxSetCurrent(context));
    CU(cuStreamCreate(&own_stream, CU_STREAM_NON_BLOCKING));
}

static inline CUdeviceptr map_chunks(size_t length, bool exportable) {
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CU(cuCtxGetDevice(&access.location.id));
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes =
                                          exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0,
                                      .location = access.location};
    CUdeviceptr address;
    CU(cuMemAddressReserve(&address, length, 0, 0, 0));
    for (size_t offset = 0; offset < length; offset += CHUNK) {
        CUmemGenericAllocationHandle handle;
        CU(cuMemCreate(&handle, CHUNK, &properties, 0));
        CU(cuMemMap(address + offset, CHUNK, 0, handle, 0));
        CU(cuMemRelease(handle));
    }
    CU(cuMemSetAccess(address, length, &access, 1));
    return address;
}

static inline struct buffer allocate(enum kind kind, size_t length) {
    CUdeviceptr address;
    if (kind == HOST || kind == PINNED)
        address = (CUdeviceptr)aligned_alloc(CHUNK, (length + CHUNK - 1) & -CHUNK);
    else if (kind == PLAIN)
        CU(cuMemAlloc(&address, length));
    else if (kind == POOL)
        CU(cuMemAllocAsync(&address, length, own_stream));
    else if (kind == MANAGED)
        CU(cuMemAllocManaged(&address, length, CU_MEM_ATTACH_GLOBAL));
    else
        address = map_chunks(length = (length + CHUNK - 1) & -CHUNK, kind == CHUNKS);
    if (kind == PINNED)
        CU(cuMemHostRegister((void *)address, length, 0));
    CU(cuStreamSynchronize(own_stream));
    return (struct buffer){(char *)address, length, kind};
}

static inline void release(struct buffer buffer) {
    CUdeviceptr address = (CUdeviceptr)buffer.at;
    if (buffer.kind == PINNED)
        CU(cuMemHostUnregister(buffer.at));
    if (buffer.kind == HOST || buffer.kind == PINNED) {
        free(buffer.at);
    } else if (buffer.kind == CHUNKS || buffer.kind == UNSHARED) {
        CU(cuMemUnmap(address, buffer.length));
        CU(cuMemAddressFree(address, buffer.length));
    } else {
        CU(cuMemFree(address));
    }
}

static inline void copy(void *to, const void *from, size_t length) {
    if (length > 0)
        CU(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, length, own_stream));
    CU(cuStreamSynchronize(own_stream));
}

#define LONGEST_PATTERN (10 * MIB)

/* Bytes that look random, and that every process computes alike from `seed`. */
static inline const char *pattern(unsigned seed) {
    enum { SEEDS = 65521 };
    static uint64_t words[(LONGEST_PATTERN + SEEDS) / 8 + 1];
    if (!words[0])
        for (uint64_t index = 0, word = 1; index < sizeof words / 8; index++) {
            word = word * 6364136223846793005u + 1442695040888963407u;
            words[index] = word ^ word >> 29;
        }
    return (const char *)words + seed * 37 % SEEDS;
}

static inline void fill(char *at, size_t length, unsigned seed) { copy(at, pattern(seed), length); }

static inline bool equals(const char *at, size_t length, const char *wanted) {
    static char seen[LONGEST_PATTERN];
    copy(seen, at, length);
    return memcmp(seen, wanted, length) == 0;
}

#define EXPECT(at, length, seed)                                                                   \
    MUST(equals(at, length, pattern(seed)), "the %zu bytes of seed %u are wrong",                  \
         (size_t)(length), (unsigned)(seed))
