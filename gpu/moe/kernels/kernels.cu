// The entry points, which src/kernels.rs lists too. A host compiler makes plain functions of them.
#include "combine.cuh"
#include "dispatch.cuh"

using namespace halyard::moe;

#ifdef __CUDACC__
#define KERNEL(name, threads, blocks_per_sm, body)                                                 \
    extern "C" __global__ __launch_bounds__(threads, blocks_per_sm) void halyard_moe_##name##_kernel( \
        const __grid_constant__ Call call) {                                                       \
        await_predecessor(), body;                                                                 \
    }
#else
#define KERNEL(name, threads, blocks_per_sm, body)                                                 \
    extern "C" void halyard_moe_##name##_kernel(const Call &call) { body; }
#endif

KERNEL(begin, CONTROL_THREADS, 2, begin(call))
KERNEL(mask, CONTROL_THREADS, 2, set_masks(call, true))
KERNEL(unmask, CONTROL_THREADS, 2, set_masks(call, false))
KERNEL(read_masks, CONTROL_THREADS, 2, read_masks(call))

KERNEL(exchange_tokens, PACK_THREADS, 4, exchange_tokens(call))
KERNEL(gather, BULK_THREADS, 8, gather(call))

KERNEL(claim, CONTROL_THREADS, 2, claim(call))
KERNEL(stage, BULK_THREADS, 8, stage(call))
KERNEL(exchange_outputs, CONTROL_THREADS, 2, exchange_outputs(call))
KERNEL(reduce, BULK_THREADS, 8, reduce(call))
