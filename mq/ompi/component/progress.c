/* Progress, and the waits of blocking calls.
 *
 * A receive that names its source fails by itself when that rank dies. One from any source could
 * wait for ever, so it is failed here once any member of its communicator is lost. */
#include "peers.h"
#include "request.h"

enum { POLLS_PER_LOOK_FOR_LOSSES = 1 << 14 };

static NEVER_INLINE void look_for_losses(void) {
    known_losses = engine_count_losses();
    if (known_losses > 0)
        requests_fail_orphans();
}

int pml_progress(void) {
    static atomic_uint polls;
    if (OPAL_UNLIKELY(every(POLLS_PER_LOOK_FOR_LOSSES, &polls)))
        look_for_losses();
    return engine_progress();
}

void await_slowly(struct operation *operation, ompi_communicator_t *anyone) {
    do {
        /* Nonblocking collectives and one-sided calls advance only here. */
        opal_progress();
        if (anyone && has_lost_a_member(anyone))
            engine_cancel(operation);
    } while (!ends_soon(operation));
    if (ending_of(operation) == CANCELLED)
        operation->ending = FAILED;
}
