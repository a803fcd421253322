/* The host's side of communication from inside CUDA kernels. Link with -lhalyard_device.
 * The kernels' side is <halyard/device.cuh>.
 *
 * Statuses and structs that start with `size` are as in <halyard.h>. All ranks make the calls that
 * are marked collective, in the same order. Any thread may call. */
#ifndef HALYARD_DEVICE_H
#define HALYARD_DEVICE_H

#include <halyard.h>

#include "device/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One rank of a group whose kernels communicate. A process may hold several ranks. */
typedef struct halyard_communicator_handle *halyard_communicator;

/* Gives `bytes` at `mine` to all ranks, and leaves what each gave at `all`, in rank order, as
 * MPI_Allgather does. It returns 0 if it succeeded. */
typedef int (*halyard_all_gather)(void *argument, const void *mine, void *all, size_t bytes);

/* In place of a GPU's ordinal: CPU threads make the calls, and every window is host memory. */
#define HALYARD_DEVICE_CPU (-1)
/* In place of a GPU's ordinal: a machine's ranks take the GPUs that they see by turns. */
#define HALYARD_DEVICE_BY_RANK (-2)

typedef struct halyard_device_options {
    size_t size;
    /* Null, or strings such as "HALYARD_DEVICE_ROUTES=proxy" and then a null. */
    const char *const *settings;
    /* It is called once, before halyard_device_open returns. If it is null, the process joins the
     * job that launched it, and `rank` and `ranks` are ignored. */
    halyard_all_gather all_gather;
    void *argument;
    int rank, ranks;
    int gpu; /* The ordinal of this rank's GPU, whose primary context is used. */
    /* The same on all ranks. Zero means 4 contexts, 256 signals and 64 counters. */
    uint32_t contexts, signals, counters;
} halyard_device_options;

/* What went wrong in this thread's latest call of this header that did not return HALYARD_OK. */
const char *halyard_device_last_error(void);

/* Collective. `options` may be null. */
halyard_status halyard_device_open(const halyard_device_options *options,
                                   halyard_communicator *communicator);

/* Aborts waits, finishes what was posted, serves the other ranks until they close too or
 * HALYARD_CLOSE_TIMEOUT passes, and frees every window. From then on the others' barriers and
 * allocations fail. A forked child may only close its parent's communicator, which does nothing. */
halyard_status halyard_device_close(halyard_communicator communicator);

/* What kernels take. It stays valid until the communicator closes. */
halyard_status halyard_device_get_handle(halyard_communicator communicator,
                                         halyard_device_handle *handle);

/* The ordinal of this rank's GPU, or HALYARD_DEVICE_CPU. */
halyard_status halyard_device_get_gpu(halyard_communicator communicator, int *gpu);

/* HALYARD_ROUTE_DIRECT, HALYARD_ROUTE_PROXY or HALYARD_ROUTE_MLX5. */
halyard_status halyard_device_route(halyard_communicator communicator, int rank, uint32_t *route);

/* The members `first`, `first + stride`, ... of `parent`, or of the world if that is null. */
halyard_status halyard_device_team(halyard_communicator communicator, const halyard_team *parent,
                                   int first, int stride, int size, halyard_team *team);

/* Collective. Waits on the host until all ranks have called it. */
halyard_status halyard_device_barrier(halyard_communicator communicator);

typedef enum halyard_placement { HALYARD_IN_GPU = 0, HALYARD_IN_HOST = 1 } halyard_placement;

/* Collective. `bytes` of zeroes on every rank, aligned to 256. */
halyard_status halyard_device_allocate(halyard_communicator communicator, size_t bytes,
                                       halyard_placement placement, halyard_window *window);

/* Makes the caller's own GPU memory, aligned to 8, a window that peers cannot name: a source of
 * puts and a target of gets. */
halyard_status halyard_device_register(halyard_communicator communicator, void *memory,
                                       size_t bytes, halyard_window *window);

/* This rank's operations on the window must be complete. If it was allocated, the call is collective
 * and, like cudaFree, waits for every running kernel of this process. */
halyard_status halyard_device_free(halyard_communicator communicator, const halyard_window *window);

/* HALYARD_OK, or the class of the first call that failed in one of this rank's kernels, which
 * halyard_device_last_error then describes. `fault` may be null. It does not wait for the GPU. */
halyard_status halyard_device_check(halyard_communicator communicator, halyard_device_fault *fault);

/* Ends this rank's waits, present and future, with the status Aborted. */
halyard_status halyard_device_abort(halyard_communicator communicator);

/* Forgets the fault and the abort. None of this rank's kernels may be using the communicator. */
halyard_status halyard_device_recover(halyard_communicator communicator);

/* Replaces HALYARD_DEVICE_TIMEOUT, also for kernels that are running or captured in a graph. */
halyard_status halyard_device_set_timeout(halyard_communicator communicator,
                                          halyard_timeout timeout);

#ifdef __cplusplus
}
#endif

#endif
