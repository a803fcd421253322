/* The component's MPI requests.
 *
 * A request goes back to the pool when neither the program nor the engine holds it, so it may be
 * freed while active, and freed or restarted by its own completion callback. */
#pragma once

#include "layout.h"

/* A plain request touches only two cache lines, which matters once deep queues outgrow the caches.
 * So `operation` holds the count of `holders`, and whether the request is `encumbered`: watched, or
 * with a `convertor` or `buffered` set. In the pool, the callback's data leads to the next. */
struct request {
    _Alignas(64) ompi_request_t base;
    struct operation operation;
    /* Whether it waits in the list of receives from any source. */
    bool watched;
    /* Whether it was cancelled because a rank died, and so ends in an error. */
    bool orphaned;
    opal_convertor_t *convertor;
    /* Its room in the buffer of MPI_Buffer_attach. */
    void *buffered;

    /* What a persistent request does each time. */
    void (*start)(struct request *request);
    struct layout layout;
    struct label label;
    mca_pml_base_send_mode_t mode;
};

struct pool {
    struct request *free;
    opal_mutex_t lock;
};
extern struct pool pool;

void requests_open(void);
void requests_close(void);
__attribute__((cold)) struct request *pool_grow(void);
int pml_start(size_t count, ompi_request_t **handles);

/* Makes a request that MPI_Start hands to `start`, or returns null if memory has run out. */
struct request *request_persist(ompi_communicator_t *comm, struct layout layout, struct label label,
                                void (*start)(struct request *request));
/* Has the request fail if a member of its communicator dies. Call it before posting. */
void request_watch(struct request *request);
/* Fails the watched requests whose communicators have lost a member. */
void requests_fail_orphans(void);
/* Completes an active request that the engine never got. */
void request_settle(struct request *request, int error);

/* An inactive request that the program holds, or null if memory has run out. */
ALWAYS_INLINE struct request *request_take(ompi_communicator_t *comm) {
    OPAL_THREAD_LOCK(&pool.lock);
    struct request *request = OPAL_LIKELY(pool.free) ? pool.free : pool_grow();
    if (OPAL_LIKELY(request))
        pool.free = request->base.req_complete_cb_data;
    OPAL_THREAD_UNLOCK(&pool.lock);
    if (OPAL_LIKELY(request)) {
        OBJ_RETAIN(comm);
        request->base.req_mpi_object.comm = comm;
        request->operation.holders = 1;
    }
    return request;
}

/* Marks it active, and held by the engine until request_ended. */
ALWAYS_INLINE void request_activate(struct request *request) {
    OPAL_THREAD_ADD_FETCH32(&request->operation.holders, 1);
    request->base.req_complete = REQUEST_PENDING;
    request->base.req_state = OMPI_REQUEST_ACTIVE;
}

ALWAYS_INLINE bool request_is_at_hand(void) {
    return !opal_using_threads() && pool.free;
}

/* request_take and request_activate in one, for a request that is at hand. It calls nothing, so its
 * caller need save no registers. */
ALWAYS_INLINE struct request *request_take_active(ompi_communicator_t *comm) {
    struct request *request = pool.free;
    pool.free = request->base.req_complete_cb_data;
    ((opal_object_t *)comm)->obj_reference_count++;
    request->base.req_mpi_object.comm = comm;
    request->operation.holders = 2;
    request->base.req_complete = REQUEST_PENDING;
    request->base.req_state = OMPI_REQUEST_ACTIVE;
    return request;
}

/* The convertor that the layout needs, if any, which lives until the request ends. */
ALWAYS_INLINE opal_convertor_t *request_convertor(struct request *request, struct layout layout,
                                                  enum direction direction) {
    opal_convertor_t *convertor = convertor_for(layout, direction);
    if (OPAL_UNLIKELY(convertor)) {
        request->convertor = convertor;
        request->operation.encumbered = true;
    }
    return convertor;
}
