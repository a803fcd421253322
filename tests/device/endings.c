/* Two ranks, of which a part ends early. The argument names the case. */
#include <halyard/device.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, halyard_device_last_error()), exit(1)))
#define OK(call) REQUIRE((call) == HALYARD_OK)

static halyard_communicator communicator;
static halyard_device_handle handle;

static void open_on(int gpu) {
    const halyard_device_options options = {.size = sizeof options, .gpu = gpu};
    OK(halyard_device_open(&options, &communicator));
    OK(halyard_device_get_handle(communicator, &handle));
}

static int said(const char *words) { return strstr(halyard_device_last_error(), words) != NULL; }

/* A child tidies up what it has inherited, as an exit handler would. */
static void forked_child(void) {
    open_on(HALYARD_DEVICE_CPU);
    const pid_t child = fork();
    if (child == 0) {
        alarm(30);
        REQUIRE(halyard_device_barrier(communicator) == HALYARD_INVALID && said("forked child"));
        REQUIRE(halyard_device_abort(communicator) == HALYARD_INVALID && said("forked child"));
        OK(halyard_device_check(communicator, NULL));
        _exit(halyard_device_close(communicator));
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    REQUIRE(!handle.state->aborted);
    OK(halyard_device_barrier(communicator));
    OK(halyard_device_close(communicator));
}

/* Rank 1 closes while rank 0 goes on. */
static void early_close(void) {
    open_on(HALYARD_DEVICE_CPU);
    for (int round = 0; handle.rank == 0 && round < 2; round++)
        REQUIRE(halyard_device_barrier(communicator) == HALYARD_PEER_LOST && said("rank 1 has closed"));
    OK(halyard_device_close(communicator));
}

/* The driver refuses stream writes, so rank 0's proxy stops as it tells kernels that rank 1 is gone. */
static void stopped_proxy(void) {
    const char *cause = "the proxy has stopped: cuStreamBatchMemOp_v2";
    open_on(0);
    if (handle.rank == 1) {
        /* It gives up on rank 0, and leaves. */
        REQUIRE(halyard_device_close(communicator) == HALYARD_TIMED_OUT);
        return;
    }
    const struct halyard_device_ring *ring = handle.route_state;
    while (!__atomic_load_n(&ring->progress.failure, __ATOMIC_ACQUIRE)) usleep(1000);
    REQUIRE(halyard_device_barrier(communicator) != HALYARD_OK && said(cause));
    REQUIRE(halyard_device_recover(communicator) != HALYARD_OK && said(cause));
    REQUIRE(ring->progress.failure);
    REQUIRE(halyard_device_close(communicator) != HALYARD_OK && said(cause));
}

int main(int count, char **words) {
    REQUIRE(count == 2);
    if (strcmp(words[1], "forked_child") == 0) forked_child();
    else if (strcmp(words[1], "early_close") == 0) early_close();
    else stopped_proxy();
}
