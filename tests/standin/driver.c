/* The stand-in's devices and contexts, and the ways to steer it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

enum { MOST_GPUS = 8, MOST_FUNCTIONS = 256, DEEPEST_STACK = 16 };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
bool initialised, kernel_running;

static int visible[MOST_GPUS], visible_count;
static struct CUctx_st primaries[MOST_GPUS];
static long contexts, contexts_made;
static _Thread_local CUcontext stack[DEEPEST_STACK];
static _Thread_local int depth;

long setting(const char *name, long otherwise) {
    const char *value = getenv(name);
    return value ? atol(value) : otherwise;
}

static struct record {
    char *function;
    long calls, skip, failures;
} records[MOST_FUNCTIONS];

static bool is_listed(const char *list, const char *name) {
    size_t length = strlen(name);
    for (const char *at = list; at && (at = strstr(at, name)); at++)
        if ((at == list || at[-1] == ',') && (at[length] == ',' || !at[length]))
            return true;
    return false;
}

static struct record *record_of(const char *function) {
    struct record *record = records;
    while (record->function && strcmp(record->function, function) != 0)
        record++;
    if (!record->function) {
        record->function = strdup(function);
        record->failures = is_listed(getenv("STANDIN_FAIL"), function) ? INT64_MAX : 0;
    }
    return record;
}

bool refuses(const char *function) {
    struct record *record = record_of(function);
    record->calls++;
    return record->skip-- <= 0 && record->failures-- > 0;
}

bool standin_refuses(const char *function) {
    LOCKED;
    return refuses(function);
}

void standin_fail(const char *function, long skip, long count) {
    LOCKED;
    struct record *record = record_of(function);
    record->skip = skip;
    record->failures = count;
}

long standin_count(const char *what) {
    LOCKED;
    return strcmp(what, "contexts") == 0         ? contexts
           : strcmp(what, "imported_bytes") == 0 ? imported_bytes
           : strcmp(what, "pinned_bytes") == 0   ? pinned_bytes
                                                 : record_of(what)->calls;
}

void standin_run_kernel(bool running) {
    LOCKED;
    kernel_running = running;
    pthread_cond_broadcast(&changed);
}

CUresult cuDriverGetVersion(int *version) {
    *version = setting("STANDIN_VERSION", 13000);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    switch (error) {
#define NAME(code)                                                                                 \
    case code:                                                                                     \
        *name = #code;                                                                             \
        return CUDA_SUCCESS;
        NAME(CUDA_SUCCESS)
        NAME(CUDA_ERROR_ALREADY_MAPPED)
        NAME(CUDA_ERROR_INVALID_CONTEXT)
        NAME(CUDA_ERROR_INVALID_VALUE)
        NAME(CUDA_ERROR_NO_DEVICE)
        NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
        NAME(CUDA_ERROR_UNKNOWN)
    default:
        *name = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuInit(unsigned flags) {
    LOCKED;
    REQUIRE(!refuses(__func__) && flags == 0, UNKNOWN);
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    long gpus = setting("STANDIN_GPUS", 2);
    visible_count = 0;
    for (const char *at = list ? list : "0,1,2,3,4,5,6,7"; *at && visible_count < MOST_GPUS; at++)
        if (*at >= '0' && *at - '0' < gpus)
            visible[visible_count++] = *at - '0';
    REQUIRE(visible_count > 0, NO_DEVICE);
    initialised = true;
    return CUDA_SUCCESS;
}

int physical(CUdevice device) {
    return device >= 0 && device < visible_count ? visible[device] : -1;
}

#define ENTER_ON(device)                                                                           \
    ENTER;                                                                                         \
    REQUIRE(physical(device) >= 0, INVALID_DEVICE)

CUresult cuDeviceGetCount(int *count) {
    ENTER;
    *count = visible_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER_ON(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    ENTER_ON(device);
    snprintf(name, room, "Stand-in GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    ENTER_ON(device);
    memset(uuid, 0xa0 + physical(device), sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *address, int room, CUdevice device) {
    ENTER_ON(device);
    snprintf(address, room, "0000:%02X:00.0", 0xa0 + physical(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER_ON(device);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
        *value = setting("STANDIN_MPS", 1);
        break;
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        *value = 1;
        break;
    default:
        *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER_ON(device);
    *can = device != peer && setting("STANDIN_PEER_ACCESS", 1);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attribute, CUdevice device,
                                 CUdevice peer) {
    (void)attribute;
    return cuDeviceCanAccessPeer(value, device, peer);
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER_IN_CONTEXT;
    REQUIRE(peer && !flags && setting("STANDIN_PEER_ACCESS", 1), PEER_ACCESS_UNSUPPORTED);
    return CUDA_SUCCESS;
}

static CUcontext begin_context(CUcontext context, CUdevice device) {
    if (!context->alive) {
        *context = (struct CUctx_st){.device = device, .id = ++contexts_made, .alive = true};
        contexts++;
    }
    return context;
}

CUcontext current_context(void) { return depth ? stack[depth - 1] : NULL; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER_ON(device);
    *context = begin_context(&primaries[device], device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER_ON(device);
    *flags = 0;
    *active = primaries[device].alive;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *options, unsigned flags,
                     CUdevice device) {
    ENTER_ON(device);
    REQUIRE(!options && !flags && depth < DEEPEST_STACK, INVALID_VALUE);
    stack[depth++] = *context = begin_context(calloc(1, sizeof **context), device);
    return CUDA_SUCCESS;
}

CUresult cuCtxDestroy(CUcontext context) {
    ENTER;
    REQUIRE(context && context->alive, INVALID_CONTEXT);
    await_idle();
    context->alive = false;
    contexts--;
    depth -= current_context() == context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER;
    *context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER;
    depth -= depth > 0;
    if (context)
        stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER;
    REQUIRE(context && context->alive && depth < DEEPEST_STACK, INVALID_CONTEXT);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER;
    REQUIRE(depth > 0, INVALID_CONTEXT);
    if (context)
        *context = current_context();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER_IN_CONTEXT;
    *device = current_context()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    ENTER;
    context = context ? context : current_context();
    REQUIRE(context && context->alive, INVALID_CONTEXT);
    *id = context->id;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    ENTER_IN_CONTEXT;
    await_idle();
    return CUDA_SUCCESS;
}
