// The entry points, which src/kernels.rs lists too. A host compiler makes plain functions of them.
#include "combine.cuh"
#include "dispatch.cuh"
#include "relay.cuh"

using namespace halyard::moe;

#ifdef __CUDACC__
#define KERNEL(name)                                                                               \
    extern "C" __global__ __launch_bounds__(MAX_THREADS, 1) void halyard_moe_##name##_kernel(      \
        const __grid_constant__ Call call)
#else
#define KERNEL(name) extern "C" void halyard_moe_##name##_kernel(const Call &call)
#endif

KERNEL(begin) { await_predecessor(), begin(call); }
KERNEL(mask) { await_predecessor(), set_masks(call, true); }
KERNEL(unmask) { await_predecessor(), set_masks(call, false); }
KERNEL(read_masks) { await_predecessor(), read_masks(call); }

KERNEL(exchange_tokens) { await_predecessor(), exchange_tokens<ALL_ROUTES>(call); }
KERNEL(exchange_tokens_direct) { await_predecessor(), exchange_tokens<DIRECT>(call); }
KERNEL(gather) { await_predecessor(), gather(call); }

KERNEL(claim) { await_predecessor(), claim<ALL_ROUTES>(call); }
KERNEL(claim_direct) { await_predecessor(), claim<DIRECT>(call); }
KERNEL(relay) { await_predecessor(), relay(call); }
KERNEL(stage) { await_predecessor(), stage(call); }
KERNEL(exchange_outputs) { await_predecessor(), exchange_outputs<ALL_ROUTES>(call); }
KERNEL(exchange_outputs_direct) { await_predecessor(), exchange_outputs<DIRECT>(call); }
KERNEL(reduce) { await_predecessor(), reduce(call); }
