/* The stand-in's streams. A thread carries out their steps, each a little after it was queued, and
 * a copy in two halves, the later bytes first. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "internal.h"

enum { LATENESS_NANOSECONDS = 20000 };

struct step {
    enum { COPY, FILL, WRITE, WAIT } action;
    CUdeviceptr to, from;
    size_t length;
    uint64_t value;
    bool needs_multiprocessor;
    struct step *next;
};

struct CUstream_st {
    CUcontext context;
    struct step *first, **end;
    uint64_t queued, done;
    CUstream next;
};

struct CUevent_st {
    CUstream stream;
    uint64_t position;
    /* It stands for a whole context, and is reached once no stream or kernel is at work. */
    bool of_context;
};

/* None is ever freed, so an event may outlive its stream. */
static CUstream streams;
static int releasing;

static bool carry_out(struct step *step) {
    uint64_t seen = 0;
    if (step->action == WAIT) {
        move_bytes((CUdeviceptr)&seen, step->to, step->length);
        return seen >= step->value;
    }
    if (step->action == WRITE) {
        __atomic_thread_fence(__ATOMIC_RELEASE);
        move_bytes(step->to, (CUdeviceptr)&step->value, step->length);
        return true;
    }
    if (step->needs_multiprocessor && kernel_running)
        return false;
    if (step->action == FILL) {
        char *bytes = memset(malloc(step->length), step->value, step->length);
        move_bytes(step->to, (CUdeviceptr)bytes, step->length);
        free(bytes);
        return true;
    }
    size_t half = step->value++ ? 0 : step->length / 16 * 8;
    move_bytes(step->to + half, step->from + half, step->length - half);
    step->length = half;
    return half == 0;
}

static bool is_idle(void) {
    CUstream stream = streams;
    while (stream && !stream->first)
        stream = stream->next;
    return !stream;
}

static void *work(void *unused) {
    for (;;) {
        nanosleep(&(struct timespec){0, LATENESS_NANOSECONDS}, NULL);
        LOCKED;
        for (CUstream stream = streams; stream; stream = stream->next) {
            for (struct step *step; (step = stream->first) && carry_out(step); free(step)) {
                stream->first = step->next;
                stream->done++;
            }
            if (!stream->first)
                stream->end = &stream->first;
        }
        pthread_cond_broadcast(&changed);
        while (is_idle())
            pthread_cond_wait(&changed, &lock);
    }
    return unused;
}

static CUstream create(void) {
    if (!streams) {
        pthread_t thread;
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        if (pthread_create(&thread, NULL, work, NULL) != 0)
            abort();
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    CUstream stream = malloc(sizeof *stream);
    *stream =
        (struct CUstream_st){.context = current_context(), .end = &stream->first, .next = streams};
    return streams = stream;
}

static CUstream resolve(CUstream stream) {
    if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
        return stream;
    CUcontext context = current_context();
    return context->default_stream = context->default_stream ?: create();
}

static CUresult enqueue(CUstream stream, struct step step) {
    REQUIRE(stream->context->alive, CONTEXT_IS_DESTROYED);
    while (releasing)
        pthread_cond_wait(&changed, &lock);
    *stream->end = malloc(sizeof step);
    **stream->end = step;
    stream->end = &(*stream->end)->next;
    stream->queued++;
    pthread_cond_broadcast(&changed);
    return CUDA_SUCCESS;
}

static CUresult await(CUstream stream, uint64_t position) {
    while (stream && stream->done < position)
        pthread_cond_wait(&changed, &lock);
    return CUDA_SUCCESS;
}

void await_idle(void) {
    for (CUstream stream = streams; stream; stream = stream->next)
        await(stream, stream->queued);
    while (kernel_running)
        pthread_cond_wait(&changed, &lock);
}

void await_idle_alone(void) {
    releasing++;
    await_idle();
    releasing--;
    pthread_cond_broadcast(&changed);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    *mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    ENTER_IN_CONTEXT;
    (void)flags, (void)priority;
    *stream = create();
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuStreamDestroy(CUstream stream) {
    ENTER;
    REQUIRE(stream && stream->context->alive, CONTEXT_IS_DESTROYED);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    ENTER;
    REQUIRE(stream > CU_STREAM_PER_THREAD || current_context(), INVALID_CONTEXT);
    *context = resolve(stream)->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER_IN_CONTEXT;
    (void)stream;
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER_IN_CONTEXT;
    return resolve(stream)->first ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER_IN_CONTEXT;
    return await(resolve(stream), resolve(stream)->queued);
}

/* As the driver does, it waits for a copy that involves pageable memory. */
static CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t length, CUstream stream, bool wait) {
    int to_gpu = -1, from_gpu = -1;
    enum place target = locate(to, length, &to_gpu), source = locate(from, length, &from_gpu);
    REQUIRE(target != UNMAPPED && source != UNMAPPED, INVALID_VALUE);
    struct step step = {.action = COPY, .to = to, .from = from, .length = length};
    step.needs_multiprocessor = target == DEVICE && source == DEVICE && to_gpu == from_gpu;
    stream = resolve(stream);
    CUresult result = enqueue(stream, step);
    wait |= target == PAGEABLE || source == PAGEABLE;
    return result ?: await(stream, wait ? stream->queued : 0);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t length, CUstream stream) {
    ENTER_IN_CONTEXT;
    return copy(to, from, length, stream, false);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t length) {
    ENTER_IN_CONTEXT;
    return copy(to, from, length, NULL, true);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *rows, CUstream stream) {
    ENTER_IN_CONTEXT;
    size_t width = rows->WidthInBytes;
    REQUIRE(rows->srcMemoryType == CU_MEMORYTYPE_HOST, NOT_SUPPORTED);
    REQUIRE(rows->dstMemoryType == CU_MEMORYTYPE_DEVICE, NOT_SUPPORTED);
    REQUIRE(width > 0 && rows->srcPitch == width && rows->dstPitch == width, INVALID_VALUE);
    return copy(rows->dstDevice, (CUdeviceptr)rows->srcHost, width * rows->Height, stream, false);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t length, CUstream stream) {
    ENTER_IN_CONTEXT;
    int gpu;
    REQUIRE(locate(to, length, &gpu) >= PINNED, INVALID_VALUE);
    struct step step = {.action = FILL, .to = to, .length = length, .value = value};
    step.needs_multiprocessor = true;
    return enqueue(resolve(stream), step);
}

static CUresult word_step(CUstream stream, int action, CUdeviceptr address, uint64_t value,
                          size_t width) {
    int gpu;
    REQUIRE(address % width == 0 && locate(address, width, &gpu) >= PINNED, INVALID_VALUE);
    REQUIRE(!is_movable(address), INVALID_VALUE);
    return enqueue(resolve(stream),
                   (struct step){.action = action, .to = address, .length = width, .value = value});
}

#define WORD_CALL(name, action, type)                                                              \
    CUresult name(CUstream stream, CUdeviceptr address, type value, unsigned flags) {              \
        ENTER_IN_CONTEXT;                                                                          \
        REQUIRE(flags == 0, INVALID_VALUE);                                                        \
        return word_step(stream, action, address, value, sizeof value);                            \
    }

WORD_CALL(cuStreamWriteValue32, WRITE, cuuint32_t)
WORD_CALL(cuStreamWriteValue64, WRITE, cuuint64_t)
WORD_CALL(cuStreamWaitValue32, WAIT, cuuint32_t)
WORD_CALL(cuStreamWaitValue64, WAIT, cuuint64_t)

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams *steps,
                            unsigned flags) {
    ENTER_IN_CONTEXT;
    REQUIRE(count < 256 && flags == 0, INVALID_VALUE);
    CUresult result = CUDA_SUCCESS;
    for (CUstreamBatchMemOpParams *step = steps; !result && step < steps + count; step++) {
        CUdeviceptr address = step->writeValue.address;
        if (step->operation == CU_STREAM_MEM_OP_WRITE_VALUE_64)
            result = word_step(stream, WRITE, address, step->writeValue.value64, 8);
        else if (step->operation == CU_STREAM_MEM_OP_WRITE_VALUE_32)
            result = word_step(stream, WRITE, address, step->writeValue.value, 4);
        else if (step->operation == CU_STREAM_MEM_OP_WAIT_VALUE_64)
            result = word_step(stream, WAIT, step->waitValue.address, step->waitValue.value64, 8);
        else
            result = CUDA_ERROR_NOT_SUPPORTED;
    }
    return result;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER_IN_CONTEXT;
    (void)flags;
    *event = calloc(1, sizeof **event);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    ENTER;
    free(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER_IN_CONTEXT;
    *event = (struct CUevent_st){resolve(stream), resolve(stream)->queued, false};
    return CUDA_SUCCESS;
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    ENTER;
    REQUIRE(context && context->alive, INVALID_CONTEXT);
    *event = (struct CUevent_st){.of_context = true};
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    ENTER;
    REQUIRE(!event->of_context || (is_idle() && !kernel_running), NOT_READY);
    bool reached = !event->stream || event->stream->done >= event->position;
    return reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER;
    return await(event->stream, event->position);
}
