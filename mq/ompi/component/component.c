/* The pml "halyard" as Open MPI finds it: the component, its module, and their start and end. */
#include "peers.h"
#include "request.h"

#include <stdarg.h>

#include "ompi/runtime/mpiruntime.h"

/* Above every pml of Open MPI's own. It considers ours only when asked to by name. */
enum { PRIORITY = 100 };

void log_error(const char *format, ...) {
    char message[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    engine_log_error(message);
}

void component_abort(void) {
    ompi_mpi_abort(MPI_COMM_WORLD, MPI_ERR_INTERN);
    abort();
}

/* Nothing is left to do for these. A peer's link goes when that peer or the engine closes. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
static int pml_del_procs(ompi_proc_t **procs, size_t count) {
    return OMPI_SUCCESS;
}

static int pml_enable(bool enable) {
    return OMPI_SUCCESS;
}

static int pml_dump(ompi_communicator_t *comm, int verbose) {
    return OMPI_ERR_NOT_SUPPORTED;
}
#pragma GCC diagnostic pop

static mca_pml_base_module_t module = {
    .pml_add_procs = pml_add_procs,
    .pml_del_procs = pml_del_procs,
    .pml_enable = pml_enable,
    .pml_progress = pml_progress,
    .pml_add_comm = pml_add_comm,
    .pml_del_comm = pml_del_comm,
    .pml_irecv_init = pml_irecv_init,
    .pml_irecv = pml_irecv,
    .pml_recv = pml_recv,
    .pml_isend_init = pml_isend_init,
    .pml_isend = pml_isend,
    .pml_send = pml_send,
    .pml_iprobe = pml_iprobe,
    .pml_probe = pml_probe,
    .pml_start = pml_start,
    .pml_improbe = pml_improbe,
    .pml_mprobe = pml_mprobe,
    .pml_imrecv = pml_imrecv,
    .pml_mrecv = pml_mrecv,
    .pml_dump = pml_dump,
    .pml_max_contextid = INT_MAX,
    .pml_max_tag = INT_MAX,
};

static int component_open(void) {
    return is_own_open_mpi() ? OMPI_SUCCESS : OMPI_ERR_NOT_AVAILABLE;
}

static mca_pml_base_module_t *component_init(int *priority, bool progress_threads,
                                             bool mpi_threads) {
    uint8_t address[ENGINE_ADDRESS_ROOM];
    size_t length = engine_open(progress_threads || mpi_threads || opal_using_threads(), address);
    if (length == 0)
        return NULL;
    if (publish_address(address, length) != OPAL_SUCCESS) {
        engine_close();
        return NULL;
    }
    requests_open();
    *priority = PRIORITY;
    return &module;
}

static int component_finalize(void) {
    opal_progress_unregister(pml_progress);
    engine_close();
    requests_close();
    return OMPI_SUCCESS;
}

__attribute__((visibility("default"))) mca_pml_base_component_t mca_pml_halyard_component = {
    .pmlm_version =
        {
            MCA_PML_BASE_VERSION_2_0_0,
            .mca_component_name = "halyard",
            MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                                  OMPI_RELEASE_VERSION),
            .mca_open_component = component_open,
        },
    .pmlm_init = component_init,
    .pmlm_finalize = component_finalize,
};
