/* From a communicator's ranks to the engine's peers. A rank is looked up when first named. */
#pragma once

#include "pml.h"

struct mca_pml_comm_t {
    /* How many peers the engine had lost when we last looked for members among them. */
    atomic_size_t losses_seen;
    atomic_bool lost_a_member;
    /* For each rank of the remote group, its peer plus one, or 0 if not yet looked up. */
    atomic_uint peers[];
};

/* A peer that the engine refuses. */
#define NO_PEER (UINT32_MAX - 1)

/* The engine's count of lost peers, as progress last saw it. */
extern atomic_size_t known_losses;

int pml_add_procs(ompi_proc_t **procs, size_t count);
int pml_add_comm(ompi_communicator_t *comm);
int pml_del_comm(ompi_communicator_t *comm);

int publish_address(const uint8_t *address, size_t length);
__attribute__((cold)) uint32_t look_up_peer(ompi_communicator_t *comm, int rank);
/* Whether a rank that a receive from any source might wait for is known to be dead. */
bool has_lost_a_member(ompi_communicator_t *comm);

/* The rank's peer if it has been looked up, and else one that the engine refuses. */
ALWAYS_INLINE uint32_t known_peer(ompi_communicator_t *comm, int rank) {
    return atomic_load_explicit(&comm->c_pml_comm->peers[rank], memory_order_relaxed) - 1;
}

ALWAYS_INLINE uint32_t peer_of(ompi_communicator_t *comm, int rank) {
    uint32_t peer = known_peer(comm, rank);
    return OPAL_LIKELY(peer != UINT32_MAX) ? peer : look_up_peer(comm, rank);
}

ALWAYS_INLINE struct label label_to(ompi_communicator_t *comm, uint32_t peer, int tag) {
    return (struct label){tag, comm->c_my_rank, comm->c_contextid, peer};
}

ALWAYS_INLINE struct label label_from(ompi_communicator_t *comm, int rank, int tag) {
    uint32_t peer = rank == MPI_ANY_SOURCE ? NO_PEER : peer_of(comm, rank);
    return (struct label){tag, rank, comm->c_contextid, peer};
}

ALWAYS_INLINE struct label label_from_known(ompi_communicator_t *comm, int rank, int tag) {
    return (struct label){tag, rank, comm->c_contextid, known_peer(comm, rank)};
}
