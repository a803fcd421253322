/* What the stand-in's files share. One lock guards all its state. */
#pragma once

#include <cuda.h>
#include <pthread.h>

#include "standin.h"

#pragma GCC visibility push(hidden)

struct CUctx_st {
    CUdevice device;
    unsigned long long id;
    bool alive;
    CUstream default_stream;
};

extern pthread_mutex_t lock;
/* Signalled when a stream moves or a kernel ends. */
extern pthread_cond_t changed;
extern bool initialised, kernel_running;
extern long imported_bytes, pinned_bytes;

long setting(const char *name, long otherwise);
CUcontext current_context(void);
/* The machine's number for a visible device, or -1. */
int physical(CUdevice device);
bool refuses(const char *function);
/* Waits, as the driver's frees do, for kernels and for every stream. */
void await_idle(void);
/* The same, while it keeps all other threads from adding to streams. */
void await_idle_alone(void);

enum place { UNMAPPED, PAGEABLE, PINNED, DEVICE };
/* Stream writes refuse memory that the driver may move. */
bool is_movable(CUdeviceptr address);
/* Where a range lies as a whole, and on which of the machine's GPUs. */
enum place locate(CUdeviceptr address, size_t length, int *gpu);
/* Copies between any two ranges. It aborts if one was freed meanwhile. */
void move_bytes(CUdeviceptr to, CUdeviceptr from, size_t length);

#pragma GCC visibility pop

static inline void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }

/* Holds the lock to the end of the block. */
#define LOCKED                                                                                     \
    pthread_mutex_t *held __attribute__((cleanup(unlock))) = &lock;                                \
    pthread_mutex_lock(held)

#define REQUIRE(condition, error)                                                                  \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return CUDA_ERROR_##error;                                                             \
    } while (0)

/* Opens each of the driver's functions. */
#define ENTER                                                                                      \
    LOCKED;                                                                                        \
    REQUIRE(!refuses(__func__), UNKNOWN);                                                          \
    REQUIRE(initialised, NOT_INITIALIZED)

#define ENTER_IN_CONTEXT                                                                           \
    ENTER;                                                                                         \
    REQUIRE(current_context() && current_context()->alive, INVALID_CONTEXT)
