/* A panic inside the library, which this provokes with a clock that fails. It must reach the program
 * as an error, and leave the endpoint usable. With an argument, the library's own handler gets it. */
#include "pair.h"

#include <errno.h>
#include <sys/syscall.h>
#include <time.h>

static _Thread_local int clock_is_broken;
static psm2_error_t raised;

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!clock_is_broken)
        return syscall(SYS_clock_gettime, clock, time);
    clock_is_broken = 0;
    errno = EINVAL;
    return -1;
}

static psm2_error_t note(psm2_ep_t from, psm2_error_t error, const char *text, psm2_error_token_t token) {
    MUST(from == ep && strstr(text, "a bug in Halyard") && token && !raised);
    return raised = error;
}

int main(int argc, char **argv) {
    psm2_mq_req_t request;
    char text[6];
    (void)argv;
    start_pair();
    OK(psm2_mq_irecv(mq, 1, ALL_BITS, 0, text, sizeof text, NULL, &request));
    if (rank == 0) {
        OK(psm2_error_register_handler(ep, argc > 1 ? PSM2_ERRHANDLER_PSM_HANDLER : note));
        /* A wait that lasts asks the time. */
        clock_is_broken = 1;
        MUST(psm2_mq_wait(&request, NULL) == PSM2_INTERNAL_ERR && raised == PSM2_INTERNAL_ERR);
    }
    swap(0);
    OK(psm2_mq_send(mq, peers[!rank], 0, 1, "after", sizeof text));
    OK(psm2_mq_wait(&request, NULL));
    MUST(!strcmp(text, "after"));
    return end_pair();
}
