/* A stand-in for libcuda, for tests on machines with no GPU. It runs no kernels.
 *
 * Its device memory faults when the CPU touches it, its copies end late and on another thread,
 * and it reuses a freed address at once. These variables shape it:
 *
 *   STANDIN_GPUS=2          how many GPUs the machine has; CUDA_VISIBLE_DEVICES picks among them
 *   STANDIN_PEER_ACCESS=1   whether one GPU reaches another's memory
 *   STANDIN_MPS=1           whether processes share a GPU through MPS
 *   STANDIN_VERSION=13000   what cuDriverGetVersion says
 *   STANDIN_FAIL=f,g        functions that always fail, named as their symbols are
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Lets `skip` calls of the function pass, and makes the `count` after them fail. */
void standin_fail(const char *function, long skip, long count);

/* How often a function was called, or the present number of "contexts", "imported_bytes" or
 * "pinned_bytes". */
long standin_count(const char *what);

/* While a kernel runs, frees, unregisters and IPC closes wait, and so do copies within a GPU.
 * As in the driver, a call that waits so also holds up every other thread's copies. */
void standin_run_kernel(bool running);

/* Where the CPU, or a model of a NIC, finds `length` bytes of one allocation or chunk. NULL if
 * they are not all in it. */
void *standin_bytes(uint64_t address, size_t length);

/* A new descriptor of the file behind `address`, and the offset in it. -1 if there is none. */
int standin_file(uint64_t address, size_t *offset);

/* Whether the call is to fail. It is counted. */
bool standin_refuses(const char *function);
