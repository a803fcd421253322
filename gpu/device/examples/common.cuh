// What each example does on the host. Build and run one with:
//
//   nvcc -arch=native ping_pong.cu $(pkg-config --cflags --libs halyard-device) -o ping_pong
//   halyard run -n 2 ./ping_pong
#pragma once

#include <halyard/device.cuh>
#include <halyard/device.h>
#include <stdio.h>
#include <stdlib.h>

using namespace halyard::device;

inline void require(bool condition, const char *otherwise) {
    if (!condition) fprintf(stderr, "%s\n", otherwise), exit(1);
}

inline void check(halyard_status status) { require(status == HALYARD_OK, halyard_device_last_error()); }
inline void check(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

// This process's rank in the job that launched it, on a GPU of its own if there are enough.
struct Rank {
    halyard_communicator communicator;
    Handle handle;

    Rank() {
        halyard_device_options options = {};
        options.size = sizeof options;
        options.gpu = HALYARD_DEVICE_BY_RANK;
        check(halyard_device_open(&options, &communicator));
        check(halyard_device_get_handle(communicator, &handle));
        int gpu;
        check(halyard_device_get_gpu(communicator, &gpu));
        check(cudaSetDevice(gpu));
    }

    ~Rank() { check(halyard_device_close(communicator)); }

    Window allocate(size_t bytes) const {
        Window window;
        check(halyard_device_allocate(communicator, bytes, HALYARD_IN_GPU, &window));
        return window;
    }

    // Waits for the kernels, and exits with an explanation if one of their calls failed.
    void finish() const {
        check(cudaGetLastError());
        check(cudaDeviceSynchronize());
        check(halyard_device_check(communicator, nullptr));
    }
};
