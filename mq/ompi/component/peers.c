/* Addresses travel through the launcher's key-value store, and are fetched only when needed. */
#include "peers.h"

#include "ompi/mca/pml/base/base.h"
#include "ompi/runtime/params.h"
#include "opal/mca/pmix/pmix.h"

#define KEY (&mca_pml_halyard_component.pmlm_version)

atomic_size_t known_losses;

int publish_address(const uint8_t *address, size_t length) {
    int result;
    OPAL_MODEX_SEND(result, OPAL_PMIX_GLOBAL, KEY, address, length);
    return result;
}

int pml_add_procs(ompi_proc_t **procs, size_t count) {
    return mca_pml_base_pml_check_selected(KEY->mca_component_name, procs, count);
}

int pml_add_comm(ompi_communicator_t *comm) {
    size_t ranks = comm->c_remote_group->grp_proc_count;
    comm->c_pml_comm = calloc(1, sizeof *comm->c_pml_comm + ranks * sizeof(atomic_uint));
    return comm->c_pml_comm ? OMPI_SUCCESS : OMPI_ERR_OUT_OF_RESOURCE;
}

int pml_del_comm(ompi_communicator_t *comm) {
    free(comm->c_pml_comm);
    comm->c_pml_comm = NULL;
    return OMPI_SUCCESS;
}

static uint32_t add_peer(ompi_proc_t *proc) {
    void *address = NULL;
    size_t length;
    int result;
    uint32_t peer = NO_PEER;
    OPAL_MODEX_RECV(result, KEY, &proc->super.proc_name, &address, &length);
    if (result != OPAL_SUCCESS)
        log_error("process %s has published no address; every rank must use the pml \"halyard\"",
                  OPAL_NAME_PRINT(proc->super.proc_name));
    else
        engine_add_peer(address, length, &peer);
    free(address);
    return peer;
}

/* Threads that race here get the same answer, since the engine knows an address again. */
uint32_t look_up_peer(ompi_communicator_t *comm, int rank) {
    ompi_proc_t *proc = ompi_comm_peer_lookup(comm, rank);
    void **kept = &proc->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_PML];
    uintptr_t entry = (uintptr_t)__atomic_load_n(kept, __ATOMIC_RELAXED);
    if (!entry) {
        entry = add_peer(proc) + 1;
        __atomic_store_n(kept, (void *)entry, __ATOMIC_RELAXED);
    }
    comm->c_pml_comm->peers[rank] = entry;
    return entry - 1;
}

bool has_lost_a_member(ompi_communicator_t *comm) {
    struct mca_pml_comm_t *own = comm->c_pml_comm;
    size_t losses = known_losses;
    /* With no barrier in MPI_Finalize, a rank that has only finished would pass for a dead one. */
    if (own->losses_seen != losses && !ompi_async_mpi_finalize) {
        own->losses_seen = losses;
        for (int rank = 0; rank < comm->c_remote_group->grp_proc_count; rank++)
            if (engine_report_if_lost(peer_of(comm, rank)))
                own->lost_a_member = true;
    }
    return own->lost_a_member;
}
