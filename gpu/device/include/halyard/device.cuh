// Halyard's API for CUDA kernels: C++17, for nvcc and NVRTC (with -default-device), sm_80 and later.
// A host compiler builds the same calls for CPU threads. The host's side is <halyard/device.h>.
#pragma once

#include "device/bulk.cuh"
#include "device/context.cuh"
