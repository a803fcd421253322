/* Receives. A blocking one keeps its operation on the stack, and needs no request. */
#include "peers.h"
#include "request.h"

enum { RECEIVES_PER_TURN = 256 };

/* Whether engine_receive_exact can take the receive, and its peer needs no looking up. */
ALWAYS_INLINE bool is_plain(ompi_datatype_t *type, int rank, int tag, ompi_communicator_t *comm) {
    return rank != MPI_ANY_SOURCE && tag != MPI_ANY_TAG && is_dense(type) &&
           known_peer(comm, rank) != UINT32_MAX;
}

int pml_recv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
             ompi_communicator_t *comm, ompi_status_public_t *status) {
    /* A loop of receives that never have to wait must not starve the rest of Open MPI. */
    static atomic_uint receives;
    if (OPAL_UNLIKELY(every(RECEIVES_PER_TURN, &receives)))
        opal_progress();

    struct layout layout = {buffer, count, type};
    struct operation operation;
    operation_prepare(&operation);
    if (OPAL_LIKELY(is_plain(type, rank, tag, comm))) {
        engine_receive_exact(label_from_known(comm, rank, tag), data_of(layout), &operation);
        await(&operation, NULL);
    } else {
        opal_convertor_t *convertor = convertor_for(layout, RECEIVING);
        engine_receive(label_from(comm, rank, tag), data_of(layout), convertor, &operation);
        await(&operation, rank == MPI_ANY_SOURCE ? comm : NULL);
        convertor_release(convertor);
    }
    return operation_status(&operation, status);
}

ALWAYS_INLINE void post(struct request *request, struct layout layout, struct label label) {
    opal_convertor_t *convertor = request_convertor(request, layout, RECEIVING);
    if (label.rank == MPI_ANY_SOURCE)
        request_watch(request);
    engine_receive(label, data_of(layout), convertor, &request->operation);
}

static NEVER_INLINE int irecv_in_full(void *buffer, size_t count, ompi_datatype_t *type, int rank,
                                      int tag, ompi_communicator_t *comm, ompi_request_t **handle) {
    struct request *request = request_take(comm);
    if (OPAL_UNLIKELY(!request))
        return MPI_ERR_NO_MEM;
    *handle = &request->base;
    request_activate(request);
    post(request, (struct layout){buffer, count, type}, label_from(comm, rank, tag));
    return MPI_SUCCESS;
}

int pml_irecv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
              ompi_communicator_t *comm, ompi_request_t **handle) {
    if (OPAL_UNLIKELY(!is_plain(type, rank, tag, comm) || !request_is_at_hand()))
        return irecv_in_full(buffer, count, type, rank, tag, comm, handle);
    struct request *request = request_take_active(comm);
    *handle = &request->base;
    return engine_receive_exact(label_from_known(comm, rank, tag),
                                data_of((struct layout){buffer, count, type}), &request->operation);
}

static void start_receive(struct request *request) {
    post(request, request->layout, request->label);
}

int pml_irecv_init(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                   ompi_communicator_t *comm, ompi_request_t **handle) {
    struct layout layout = {buffer, count, type};
    struct request *request =
        request_persist(comm, layout, label_from(comm, rank, tag), start_receive);
    if (!request)
        return MPI_ERR_NO_MEM;
    *handle = &request->base;
    return MPI_SUCCESS;
}

int pml_imrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
               ompi_request_t **handle) {
    struct layout layout = {buffer, count, type};
    struct request *request = request_take((*message)->comm);
    if (!request)
        return MPI_ERR_NO_MEM;
    uint64_t claim = (uintptr_t)(*message)->req_ptr;
    OBJ_RELEASE((*message)->comm);
    ompi_message_return(*message);
    *message = MPI_MESSAGE_NULL;
    *handle = &request->base;
    request_activate(request);
    engine_receive_claimed(claim, data_of(layout), request_convertor(request, layout, RECEIVING),
                           &request->operation);
    return MPI_SUCCESS;
}

int pml_mrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
              ompi_status_public_t *status) {
    ompi_request_t *handle;
    int error = pml_imrecv(buffer, count, type, message, &handle);
    if (error != MPI_SUCCESS)
        return error;
    ompi_request_wait_completion(handle);
    error = handle->req_status.MPI_ERROR;
    if (status != MPI_STATUS_IGNORE) {
        int untouched = status->MPI_ERROR;
        *status = handle->req_status;
        status->MPI_ERROR = untouched;
    }
    ompi_request_free(&handle);
    return error;
}
