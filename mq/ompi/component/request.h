/* The component's MPI requests.
 *
 * A request goes back to the pool when neither the program nor the engine holds it, so it may be
 * freed while active, and freed or restarted by its own completion callback. */
#pragma once

#include "layout.h"

/* What matching touches comes first, since deep queues outgrow the caches. */
struct request {
    _Alignas(64) ompi_request_t base;
    struct operation operation;
    int32_t holders;
    /* Whether it waits in the list of receives from any source. */
    bool watched;
    /* Whether it was cancelled because a rank died, and so ends in an error. */
    bool orphaned;
    /* Whether `convertor` or `buffered` is set, or it is watched. */
    bool encumbered;
    opal_convertor_t *convertor;
    /* Its room in the buffer of MPI_Buffer_attach. */
    void *buffered;
    struct request *next_free;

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
        pool.free = request->next_free;
    OPAL_THREAD_UNLOCK(&pool.lock);
    if (OPAL_LIKELY(request)) {
        OBJ_RETAIN(comm);
        request->base.req_mpi_object.comm = comm;
        request->holders = 1;
    }
    return request;
}

/* Marks it active, and held by the engine until request_ended. */
ALWAYS_INLINE void request_activate(struct request *request) {
    OPAL_THREAD_ADD_FETCH32(&request->holders, 1);
    request->base.req_complete = REQUEST_PENDING;
    request->base.req_state = OMPI_REQUEST_ACTIVE;
}

/* The convertor that the layout needs, if any, which lives until the request ends. */
ALWAYS_INLINE opal_convertor_t *request_convertor(struct request *request, struct layout layout,
                                                  enum direction direction) {
    opal_convertor_t *convertor = convertor_for(layout, direction);
    if (OPAL_UNLIKELY(convertor)) {
        request->convertor = convertor;
        request->encumbered = true;
    }
    return convertor;
}
