/* Sends of every mode. A short one with a clear way leaves at once, and needs no request. */
#include "ompi_config.h"

#include "ompi/mca/pml/base/pml_base_bsend.h"

#include "peers.h"
#include "request.h"

/* Copies the message to the attached buffer, and sends it from there by a request of our own. */
static int send_buffered(struct layout layout, struct label label, ompi_communicator_t *comm) {
    size_t length = data_of(layout).length;
    void *copy = NULL;
    /* A try that fails makes progress, which may free room. */
    for (int tries = 0; length > 0 && !copy; tries++) {
        if (tries == 2)
            return MPI_ERR_BUFFER;
        copy = mca_pml_base_bsend_request_alloc_buf(length);
    }
    opal_convertor_t *convertor = convertor_for(layout, SENDING);
    bool copied = !copy || engine_copy(data_of(layout), convertor, copy);
    convertor_release(convertor);
    struct request *request = copied ? request_take(comm) : NULL;
    if (!request) {
        if (copy)
            mca_pml_base_bsend_request_free(copy);
        return copied ? MPI_ERR_NO_MEM : MPI_ERR_BUFFER;
    }
    if (copy) {
        request->buffered = copy;
        request->operation.encumbered = true;
    }
    request_activate(request);
    engine_send(label, (struct data){copy, length}, NULL, &request->operation, false);
    ompi_request_t *handle = &request->base;
    int error = REQUEST_COMPLETE(handle) ? handle->req_status.MPI_ERROR : MPI_SUCCESS;
    ompi_request_free(&handle);
    return error;
}

static void post(struct request *request, struct layout layout, struct label label,
                 mca_pml_base_send_mode_t mode) {
    /* Open MPI's one-sided calls read a send's status, and the engine leaves a quick one's alone. */
    request->operation.tag = label.tag;
    request->operation.rank = label.rank;
    request->operation.length = data_of(layout).length;
    engine_send(label, data_of(layout), request_convertor(request, layout, SENDING),
                &request->operation, mode == MCA_PML_BASE_SEND_SYNCHRONOUS);
}

/* With no `handle`, it returns when the send is complete. */
static int send_in_turn(struct layout layout, struct label label, mca_pml_base_send_mode_t mode,
                        ompi_communicator_t *comm, ompi_request_t **handle) {
    if (handle) {
        struct request *request = request_take(comm);
        if (!request)
            return MPI_ERR_NO_MEM;
        *handle = &request->base;
        request_activate(request);
        post(request, layout, label, mode);
        return MPI_SUCCESS;
    }
    struct operation operation;
    operation_prepare(&operation);
    opal_convertor_t *convertor = convertor_for(layout, SENDING);
    engine_send(label, data_of(layout), convertor, &operation,
                mode == MCA_PML_BASE_SEND_SYNCHRONOUS);
    await(&operation, NULL);
    convertor_release(convertor);
    return operation_status(&operation, MPI_STATUS_IGNORE);
}

int send_bytes_in_turn(struct label label, struct data data, ompi_communicator_t *comm,
                       ompi_request_t **handle) {
    /* With threads the engine has a lock, so this has not been tried. */
    if (opal_using_threads() && engine_send_at_once(label, data))
        return MPI_SUCCESS;
    struct layout layout = {data.address, data.length, MPI_BYTE};
    return send_in_turn(layout, label, MCA_PML_BASE_SEND_STANDARD, comm, handle);
}

static NEVER_INLINE int send_in_full(const void *buffer, size_t count, ompi_datatype_t *type,
                                     int rank, int tag, mca_pml_base_send_mode_t mode,
                                     ompi_communicator_t *comm, ompi_request_t **handle) {
    struct layout layout = {buffer, count, type};
    struct label label = label_to(comm, peer_of(comm, rank), tag);
    if (mode != MCA_PML_BASE_SEND_SYNCHRONOUS && is_contiguous(layout) &&
        engine_send_at_once(label, data_of(layout)))
        return MPI_SUCCESS;
    if (mode == MCA_PML_BASE_SEND_BUFFERED)
        return send_buffered(layout, label, comm);
    return send_in_turn(layout, label, mode, comm, handle);
}

ALWAYS_INLINE int begin(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                       mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                       ompi_request_t **handle) {
    uint32_t peer = known_peer(comm, rank);
    if (OPAL_UNLIKELY(mode != MCA_PML_BASE_SEND_STANDARD || !is_dense(type) || peer == UINT32_MAX))
        return send_in_full(buffer, count, type, rank, tag, mode, comm, handle);
    return engine_send_bytes(label_to(comm, peer, tag), data_of((struct layout){buffer, count, type}),
                             comm, handle);
}

int pml_send(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
             mca_pml_base_send_mode_t mode, ompi_communicator_t *comm) {
    return begin(buffer, count, type, rank, tag, mode, comm, NULL);
}

int pml_isend(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
              mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle) {
    /* Open MPI's one request that is always complete. */
    *handle = &ompi_request_empty;
    return begin(buffer, count, type, rank, tag, mode, comm, handle);
}

static void start_send(struct request *request) {
    ompi_communicator_t *comm = request->base.req_mpi_object.comm;
    if (request->mode == MCA_PML_BASE_SEND_BUFFERED)
        request_settle(request, send_buffered(request->layout, request->label, comm));
    else
        post(request, request->layout, request->label, request->mode);
}

int pml_isend_init(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                   mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                   ompi_request_t **handle) {
    struct layout layout = {buffer, count, type};
    struct request *request =
        request_persist(comm, layout, label_to(comm, peer_of(comm, rank), tag), start_send);
    if (!request)
        return MPI_ERR_NO_MEM;
    request->mode = mode;
    *handle = &request->base;
    return MPI_SUCCESS;
}
