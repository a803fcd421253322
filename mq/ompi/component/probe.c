/* Probes. A matched one keeps the engine's claim in Open MPI's message. */
#include "peers.h"

_Static_assert(sizeof(void *) >= sizeof(uint64_t), "a claim is kept in a pointer");

/* Looks, and if nothing is there, makes progress and looks again. */
static int look(int rank, int tag, ompi_communicator_t *comm, int *found, uint64_t *claim,
                ompi_status_public_t *status) {
    struct label label = label_from(comm, rank, tag);
    struct operation operation;
    operation_prepare(&operation);
    engine_probe(label, claim, &operation);
    if (ending_of(&operation) == PENDING) {
        opal_progress();
        engine_probe(label, claim, &operation);
    }
    *found = ending_of(&operation) == DONE;
    if (ending_of(&operation) != PENDING)
        return operation_status(&operation, status);
    return rank == MPI_ANY_SOURCE && has_lost_a_member(comm) ? MPI_ERR_OTHER : MPI_SUCCESS;
}

int pml_iprobe(int rank, int tag, ompi_communicator_t *comm, int *found,
               ompi_status_public_t *status) {
    return look(rank, tag, comm, found, NULL, status);
}

int pml_improbe(int rank, int tag, ompi_communicator_t *comm, int *found, ompi_message_t **message,
                ompi_status_public_t *status) {
    *message = MPI_MESSAGE_NULL;
    /* First, since a claim cannot be given back. */
    ompi_message_t *matched = ompi_message_alloc();
    if (!matched)
        return MPI_ERR_NO_MEM;
    ompi_status_public_t own;
    if (status == MPI_STATUS_IGNORE)
        status = &own;
    uint64_t claim;
    int error = look(rank, tag, comm, found, &claim, status);
    if (!*found) {
        ompi_message_return(matched);
        return error;
    }
    OBJ_RETAIN(comm);
    matched->comm = comm;
    matched->req_ptr = (void *)(uintptr_t)claim;
    matched->peer = status->MPI_SOURCE;
    matched->count = status->_ucount;
    *message = matched;
    return MPI_SUCCESS;
}

int pml_probe(int rank, int tag, ompi_communicator_t *comm, ompi_status_public_t *status) {
    int found = false, error = MPI_SUCCESS;
    while (!found && error == MPI_SUCCESS)
        error = pml_iprobe(rank, tag, comm, &found, status);
    return error;
}

int pml_mprobe(int rank, int tag, ompi_communicator_t *comm, ompi_message_t **message,
               ompi_status_public_t *status) {
    int found = false, error = MPI_SUCCESS;
    while (!found && error == MPI_SUCCESS)
        error = pml_improbe(rank, tag, comm, &found, message, status);
    return error;
}
