/* What the files of the component share: the entry points of the pml, and small helpers. */
#pragma once

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/message/message.h"

#include "engine.h"

_Static_assert(MPI_ANY_SOURCE == -1 && MPI_ANY_TAG == -1, "the Rust half knows the wildcards");

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NEVER_INLINE __attribute__((noinline))

/* component.c */
extern mca_pml_base_component_t mca_pml_halyard_component;
__attribute__((format(printf, 1, 2), cold)) void log_error(const char *format, ...);

/* build.c */
bool is_own_open_mpi(void);

/* send.c */
int pml_send(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
             mca_pml_base_send_mode_t mode, ompi_communicator_t *comm);
int pml_isend(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
              mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle);
int pml_isend_init(const void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                   mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                   ompi_request_t **handle);

/* receive.c */
int pml_recv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
             ompi_communicator_t *comm, ompi_status_public_t *status);
int pml_irecv(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
              ompi_communicator_t *comm, ompi_request_t **handle);
int pml_irecv_init(void *buffer, size_t count, ompi_datatype_t *type, int rank, int tag,
                   ompi_communicator_t *comm, ompi_request_t **handle);
int pml_mrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
              ompi_status_public_t *status);
int pml_imrecv(void *buffer, size_t count, ompi_datatype_t *type, ompi_message_t **message,
               ompi_request_t **handle);

/* probe.c */
int pml_iprobe(int rank, int tag, ompi_communicator_t *comm, int *found,
               ompi_status_public_t *status);
int pml_probe(int rank, int tag, ompi_communicator_t *comm, ompi_status_public_t *status);
int pml_improbe(int rank, int tag, ompi_communicator_t *comm, int *found, ompi_message_t **message,
                ompi_status_public_t *status);
int pml_mprobe(int rank, int tag, ompi_communicator_t *comm, ompi_message_t **message,
               ompi_status_public_t *status);

/* progress.c */
int pml_progress(void);
/* Waits for a blocking call's operation. `anyone` is its communicator if it receives from any
 * source, and else null. */
void await_slowly(struct operation *operation, ompi_communicator_t *anyone);

ALWAYS_INLINE enum ending ending_of(struct operation *operation) {
    return atomic_load_explicit(&operation->ending, memory_order_acquire);
}

/* Readies an operation for a blocking call or a probe. */
ALWAYS_INLINE void operation_prepare(struct operation *operation) {
    *operation = (struct operation){.id = NO_ID};
}

/* Says whether this call is the last of a `period`. Threads may lose a count, which does no harm. */
ALWAYS_INLINE bool every(unsigned period, atomic_uint *calls) {
    unsigned count = atomic_load_explicit(calls, memory_order_relaxed) + 1;
    atomic_store_explicit(calls, count, memory_order_relaxed);
    return count % period == 0;
}

/* Fills in all of `status` but the error, as MPI asks of a single call, and returns the error. */
ALWAYS_INLINE int operation_status(struct operation *operation, ompi_status_public_t *status) {
    enum ending ending = ending_of(operation);
    if (status != MPI_STATUS_IGNORE) {
        status->MPI_SOURCE = operation->rank;
        status->MPI_TAG = operation->tag;
        status->_ucount = operation->length;
        status->_cancelled = ending == CANCELLED;
    }
    if (OPAL_LIKELY(ending == DONE) || ending == CANCELLED)
        return MPI_SUCCESS;
    return ending == TRUNCATED ? MPI_ERR_TRUNCATE : MPI_ERR_OTHER;
}

/* Polls the engine alone for a while, and says whether the operation has ended. On a crowded core
 * each poll gives up a time slice, and the rest of Open MPI cannot wait for that many. */
ALWAYS_INLINE bool ends_soon(struct operation *operation) {
    return ending_of(operation) != PENDING || (!engine_is_crowded() && engine_await(operation));
}

/* As await_slowly, but a short wait polls the engine alone. */
ALWAYS_INLINE void await(struct operation *operation, ompi_communicator_t *anyone) {
    if (!ends_soon(operation))
        await_slowly(operation, anyone);
}
