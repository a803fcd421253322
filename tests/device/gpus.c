/* Opens a communicator on each rank's GPU, and prints which that is and its route to each rank. */
#include <halyard/device.h>
#include <stdio.h>

#define CALL(call)                                                                                 \
    if ((call) != HALYARD_OK) return fprintf(stderr, "%s\n", halyard_device_last_error()), 1

int main(void) {
    const halyard_device_options options = {.size = sizeof options, .gpu = HALYARD_DEVICE_BY_RANK};
    halyard_communicator communicator;
    halyard_device_handle handle;
    halyard_window window;
    int gpu;
    CALL(halyard_device_open(&options, &communicator));
    CALL(halyard_device_get_handle(communicator, &handle));
    CALL(halyard_device_get_gpu(communicator, &gpu));
    CALL(halyard_device_allocate(communicator, 5 << 20, HALYARD_IN_GPU, &window));
    CALL(halyard_device_free(communicator, &window));
    CALL(halyard_device_allocate(communicator, 100, HALYARD_IN_HOST, &window));

    printf("rank %d on GPU %d:", handle.rank, gpu);
    for (int rank = 0; rank < handle.ranks; rank++) {
        uint32_t route;
        CALL(halyard_device_route(communicator, rank, &route));
        printf(route == HALYARD_ROUTE_DIRECT ? " direct" : " proxy");
    }
    printf("\n");
    CALL(halyard_device_close(communicator));
    return 0;
}
