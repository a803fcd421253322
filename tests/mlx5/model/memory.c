/* The adapter's access to memory. That of a GPU goes through the copy engines, which work while
 * kernels run. CUDA is used only if the process has loaded it. */
#include "model.h"

#include <dlfcn.h>
#include <time.h>
#include <unistd.h>

enum { ATTRIBUTE_CONTEXT = 1, ATTRIBUTE_MEMORY_TYPE = 2, TYPE_DEVICE = 2, NON_BLOCKING = 1, CAPTURE_RELAXED = 2 };
enum { STAGE_BYTES = 1 << 20 };

static struct {
    int (*cuPointerGetAttributes)(unsigned, int *, void **, void *);
    int (*cuCtxGetCurrent)(void **), (*cuCtxPushCurrent_v2)(void *), (*cuCtxPopCurrent_v2)(void **);
    int (*cuStreamCreate)(void **, unsigned), (*cuStreamSynchronize)(void *);
    int (*cuMemHostRegister_v2)(void *, size_t, unsigned);
    int (*cuMemcpyAsync)(void *, const void *, size_t, void *);
    int (*cuThreadExchangeStreamCaptureMode)(int *); /* It may be missing. */
    void *context, *stream, *stage;
} cuda;
static pthread_mutex_t cuda_lock = PTHREAD_MUTEX_INITIALIZER;

static void succeed(const char *name, int result) { REQUIRE(result == 0, "%s gave error %d", name, result); }
#define CUDA(name, ...) succeed(#name, cuda.name(__VA_ARGS__))

static bool has_cuda(void) {
    if (cuda.cuPointerGetAttributes) return true;
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return false;
    cuda.cuThreadExchangeStreamCaptureMode = dlsym(library, "cuThreadExchangeStreamCaptureMode");
#define LOAD(name) REQUIRE((cuda.name = dlsym(library, #name)), "libcuda lacks " #name);
    LOAD(cuCtxGetCurrent) LOAD(cuCtxPushCurrent_v2) LOAD(cuCtxPopCurrent_v2) LOAD(cuStreamCreate)
    LOAD(cuStreamSynchronize) LOAD(cuMemcpyAsync) LOAD(cuMemHostRegister_v2) LOAD(cuPointerGetAttributes)
    return true;
}

struct memory memory_at(void *base, size_t size) {
    void *context = NULL;
    unsigned type = 0;
    pthread_mutex_lock(&cuda_lock);
    if (has_cuda()) {
        int asked[] = {ATTRIBUTE_CONTEXT, ATTRIBUTE_MEMORY_TYPE};
        cuda.cuPointerGetAttributes(2, asked, (void *[]){&context, &type}, base);
    }
    if (type == TYPE_DEVICE && !cuda.context) {
        if (!context) CUDA(cuCtxGetCurrent, &context);
        CUDA(cuCtxPushCurrent_v2, context);
        CUDA(cuStreamCreate, &cuda.stream, NON_BLOCKING);
        CUDA(cuMemHostRegister_v2, cuda.stage = aligned_alloc(getpagesize(), STAGE_BYTES), STAGE_BYTES, 0);
        CUDA(cuCtxPopCurrent_v2, &cuda.context);
    }
    pthread_mutex_unlock(&cuda_lock);
    return (struct memory){base, size, type == TYPE_DEVICE ? cuda.context : NULL};
}

void memory_occupy(void *page) {
    if (!cuda.context) return;
    CUDA(cuCtxPushCurrent_v2, cuda.context);
    CUDA(cuMemHostRegister_v2, page, getpagesize(), 0);
    CUDA(cuCtxPopCurrent_v2, &(void *){0});
}

static void copy_with_gpu(const struct memory *memory, char *device, char *host, size_t size, bool writes) {
    pthread_mutex_lock(&cuda_lock);
    CUDA(cuCtxPushCurrent_v2, memory->cuda_context);
    /* Otherwise no thread may wait for a stream while the program captures a graph. */
    int mode = CAPTURE_RELAXED;
    if (cuda.cuThreadExchangeStreamCaptureMode) CUDA(cuThreadExchangeStreamCaptureMode, &mode);
    for (size_t done = 0, piece; done < size; done += piece) {
        piece = size - done < STAGE_BYTES ? size - done : STAGE_BYTES;
        if (writes) CUDA(cuMemcpyAsync, device + done, memcpy(cuda.stage, host + done, piece), piece, cuda.stream);
        else CUDA(cuMemcpyAsync, cuda.stage, device + done, piece, cuda.stream);
        CUDA(cuStreamSynchronize, cuda.stream);
        if (!writes) memcpy(host + done, cuda.stage, piece);
    }
    if (cuda.cuThreadExchangeStreamCaptureMode) CUDA(cuThreadExchangeStreamCaptureMode, &mode);
    CUDA(cuCtxPopCurrent_v2, &(void *){0});
    pthread_mutex_unlock(&cuda_lock);
}

static char *within(const struct memory *memory, size_t offset, size_t size) {
    REQUIRE(offset <= memory->size && size <= memory->size - offset, "an access is out of bounds");
    return memory->base + offset;
}

void memory_read(const struct memory *memory, size_t offset, void *into, size_t size) {
    char *from = within(memory, offset, size);
    if (memory->cuda_context) copy_with_gpu(memory, from, into, size, false);
    else if (size == 8 && (uintptr_t)from % 8 == 0)
        memcpy(into, &(uint64_t){__atomic_load_n((uint64_t *)from, __ATOMIC_ACQUIRE)}, 8);
    else memcpy(into, from, size);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
}

/* As over PCIe, writes show in order, and 16 aligned bytes are never torn. */
void memory_write(const struct memory *memory, size_t offset, const void *from, size_t size) {
    char *to = within(memory, offset, size);
    if (memory->cuda_context) return copy_with_gpu(memory, to, (char *)from, size, true);
    for (size_t done = 0, unit; done < size; done += unit) {
        uint64_t __attribute__((vector_size(16))) words = {0};
        for (unit = 16; (uintptr_t)(to + done) % unit || unit > size - done;) unit /= 2;
        memcpy(&words, (const char *)from + done, unit);
        const uint64_t word = words[0];
        __atomic_thread_fence(__ATOMIC_RELEASE);
        if (unit == 16) *(volatile typeof(words) *)(to + done) = words;
        else if (unit == 8) __atomic_store_n((uint64_t *)(to + done), word, __ATOMIC_RELEASE);
        else if (unit == 4) __atomic_store_n((uint32_t *)(to + done), word, __ATOMIC_RELEASE);
        else if (unit == 2) __atomic_store_n((uint16_t *)(to + done), word, __ATOMIC_RELEASE);
        else __atomic_store_n(to + done, word, __ATOMIC_RELEASE);
    }
}

static struct held {
    struct held *next;
    struct memory memory;
    size_t offset, size;
    long due;
    char bytes[];
} *oldest, **newest = &oldest;

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void memory_deliver(const struct memory *memory, size_t offset, const void *from, size_t size) {
    if (!model.late) return memory_settle(true), memory_write(memory, offset, from, size);
    struct held *held = malloc(sizeof *held + size);
    *held = (struct held){NULL, *memory, offset, size, milliseconds() + model.late};
    memcpy(held->bytes, from, size);
    *newest = held, newest = &held->next;
}

void memory_settle(bool all) {
    for (struct held *held; (held = oldest) && (all || held->due <= milliseconds()); free(held)) {
        memory_write(&held->memory, held->offset, held->bytes, held->size);
        if (!(oldest = held->next)) newest = &oldest;
    }
}
