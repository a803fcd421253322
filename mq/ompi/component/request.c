/* The pool of requests, and the end of a request's life. */
#include "request.h"

#include "ompi/mca/pml/base/pml_base_bsend.h"

#include "peers.h"

enum { BLOCK_REQUESTS = 128 };

struct block {
    struct request requests[BLOCK_REQUESTS];
    struct block *next;
};

struct pool pool;
static struct block *blocks;

/* The pending receives from any source. The lock is taken before the engine's. */
static opal_list_t watched;
static opal_mutex_t watched_lock;

void requests_open(void) {
    OBJ_CONSTRUCT(&pool.lock, opal_mutex_t);
    OBJ_CONSTRUCT(&watched, opal_list_t);
    OBJ_CONSTRUCT(&watched_lock, opal_mutex_t);
}

void requests_close(void) {
    for (struct block *next; blocks; blocks = next) {
        next = blocks->next;
        free(blocks);
    }
    pool.free = NULL;
    OBJ_DESTRUCT(&watched_lock);
    OBJ_DESTRUCT(&watched);
    OBJ_DESTRUCT(&pool.lock);
}

ALWAYS_INLINE void put_in_pool(struct request *request) {
    request->base.req_complete_cb = NULL;
    request->base.req_complete_cb_data = pool.free;
    pool.free = request;
}

static NEVER_INLINE int let_go(struct request *request) {
    if (OPAL_THREAD_ADD_FETCH32(&request->operation.holders, -1) > 0)
        return OMPI_SUCCESS;
    ompi_communicator_t *comm = request->base.req_mpi_object.comm;
    OMPI_REQUEST_FINI(&request->base);
    if (request->base.req_persistent) {
        OBJ_RELEASE(request->layout.type);
        request->base.req_persistent = false;
    }
    OPAL_THREAD_SCOPED_LOCK(&pool.lock, put_in_pool(request));
    OBJ_RELEASE(comm);
    return OMPI_SUCCESS;
}

static int request_free(ompi_request_t **handle) {
    struct request *request = (struct request *)*handle;
    *handle = MPI_REQUEST_NULL;
    opal_object_t *comm = (opal_object_t *)request->base.req_mpi_object.comm;
    int32_t references = comm->obj_reference_count;
    if (OPAL_UNLIKELY(opal_using_threads() || request->operation.holders > 1 || references == 1 ||
                      request->base.req_persistent ||
                      request->base.req_f_to_c_index != MPI_UNDEFINED))
        return let_go(request);
    /* What let_go would do, with no call. */
    comm->obj_reference_count = references - 1;
    request->base.req_state = OMPI_REQUEST_INVALID;
    put_in_pool(request);
    return OMPI_SUCCESS;
}

static int request_cancel(ompi_request_t *handle, int unused __opal_attribute_unused__) {
    engine_cancel(&((struct request *)handle)->operation);
    engine_progress();
    return OMPI_SUCCESS;
}

struct request *pool_grow(void) {
    struct block *block = aligned_alloc(_Alignof(struct block), sizeof *block);
    if (!block)
        return NULL;
    *block = (struct block){.next = blocks};
    blocks = block;
    for (int at = BLOCK_REQUESTS - 1; at >= 0; at--) {
        struct request *request = &block->requests[at];
        OBJ_CONSTRUCT(&request->base, ompi_request_t);
        request->base.req_type = OMPI_REQUEST_PML;
        request->base.req_start = pml_start;
        request->base.req_free = request_free;
        request->base.req_cancel = request_cancel;
        request->operation.id = NO_ID;
        request->operation.in_request = true;
        put_in_pool(request);
    }
    return pool.free;
}

struct request *request_persist(ompi_communicator_t *comm, struct layout layout, struct label label,
                                void (*start)(struct request *request)) {
    struct request *request = request_take(comm);
    if (request) {
        OMPI_REQUEST_INIT(&request->base, true);
        OBJ_RETAIN(layout.type);
        request->base.req_status = ompi_status_empty;
        request->layout = layout;
        request->label = label;
        request->start = start;
    }
    return request;
}

int pml_start(size_t count, ompi_request_t **handles) {
    for (size_t at = 0; at < count; at++) {
        struct request *request = (struct request *)handles[at];
        if (request && request->base.req_type == OMPI_REQUEST_PML) {
            request_activate(request);
            request->start(request);
        }
    }
    return OMPI_SUCCESS;
}

void request_watch(struct request *request) {
    /* A callback means a standing receive of Open MPI's own, which never looks for errors. */
    if (request->base.req_complete_cb)
        return;
    request->watched = request->operation.encumbered = true;
    OPAL_THREAD_SCOPED_LOCK(&watched_lock, opal_list_append(&watched, &request->base.super.super));
}

void requests_fail_orphans(void) {
    OPAL_THREAD_LOCK(&watched_lock);
    opal_list_item_t *item;
    OPAL_LIST_FOREACH(item, &watched, opal_list_item_t) {
        struct request *request = (struct request *)item;
        if (has_lost_a_member(request->base.req_mpi_object.comm)) {
            request->orphaned = true;
            engine_cancel(&request->operation);
        }
    }
    OPAL_THREAD_UNLOCK(&watched_lock);
}

static void disencumber(struct request *request) {
    if (request->watched)
        OPAL_THREAD_SCOPED_LOCK(&watched_lock,
                                opal_list_remove_item(&watched, &request->base.super.super));
    if (request->orphaned && ending_of(&request->operation) == CANCELLED)
        request->operation.ending = FAILED;
    if (request->buffered)
        mca_pml_base_bsend_request_free(request->buffered);
    convertor_release(request->convertor);
    request->convertor = request->buffered = NULL;
    request->watched = request->orphaned = request->operation.encumbered = false;
}

static void complete(struct request *request, int error) {
    request->base.req_status.MPI_ERROR = error;
    ompi_request_complete(&request->base, true);
    let_go(request);
}

ALWAYS_INLINE struct request *request_of(struct operation *operation) {
    return (void *)((char *)operation - offsetof(struct request, operation));
}

void request_ended(struct operation *operation) {
    struct request *request = request_of(operation);
    if (operation->encumbered)
        disencumber(request);
    complete(request, operation_status(operation, &request->base.req_status));
}

bool request_end_quietly(struct operation *operation, int tag, int rank, size_t length) {
    ompi_request_t *base = &request_of(operation)->base;
    if (OPAL_UNLIKELY(opal_using_threads() || operation->encumbered || operation->holders == 1 ||
                      base->req_complete_cb))
        return false;
    operation->holders--;
    base->req_status = (ompi_status_public_t){.MPI_SOURCE = rank, .MPI_TAG = tag, ._ucount = length};
    ompi_wait_sync_t *waiter = (void *)base->req_complete;
    base->req_complete = REQUEST_COMPLETED;
    /* All that wait_sync_update does where there are no threads. */
    if (waiter != REQUEST_PENDING)
        waiter->count--;
    return true;
}

void request_settle(struct request *request, int error) {
    request->base.req_status = ompi_status_empty;
    complete(request, error);
}
