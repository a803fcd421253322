// NVIDIA's IBGDA header as a second client of queues that Halyard has made.
//
// It takes itself for rank 1 of 2, and a window of a one-rank communicator for its heap on both.
#pragma once

#ifndef __CUDACC__
#include "cpu_cuda.h"
#endif
#include "non_abi/device/pt-to-pt/ibgda_device.cuh"

#include <halyard/device.cuh>

namespace nvidia {

namespace ours = halyard::device::detail::mlx5;
using halyard::device::u32;

constexpr int PEER = 0;
constexpr u32 MOST_QUEUES = 64;
// The end of the window takes the results of its atomics.
constexpr u32 RESULT_BYTES = 3 * NVSHMEMI_IBGDA_IBUF_SLOT_SIZE;

// All that its kernels read. The first two go to its constants, and the rest stays where it is.
struct State {
    nvshmemi_ibgda_device_state_t ibgda;
    nvshmemi_device_host_state_t job;
    nvshmemi_ibgda_device_qp_t pairs[2 * MOST_QUEUES];
    nvshmemi_ibgda_device_cq_t completions[MOST_QUEUES];
    void *heaps[2];
    uint32_t switches[MOST_QUEUES + 1];
};

// Gives it the unused queues of `count` contexts from `first`, one for each block. `state` is zeroes.
HALYARD_INLINE void borrow(State &state, const halyard_device_handle &handle, const halyard_window &window,
                           u32 first, u32 count) {
    const ours::Fleet fleet = ours::Fleet::of(handle, first);
    const ours::Shape shape = fleet.shape();
    const ours::Key key = fleet.port(0, 0)->keys[window.index];
    const bool is_dc = shape.vector_segments;
    char *const heap = static_cast<char *>(window.local);

    for (u32 i = 0; i < count; i++) {
        const ours::SendQueue &queue = fleet.queue(0, 0)[i];
        nvshmemi_ibgda_device_qp_t &pair = state.pairs[is_dc ? i : 2 * i + PEER];
        nvshmemi_ibgda_device_cq_t &completions = state.completions[i];
        completions.qp_type = pair.qp_type = is_dc ? NVSHMEMI_IBGDA_DEVICE_QP_TYPE_DCI : NVSHMEMI_IBGDA_DEVICE_QP_TYPE_RC;
        completions.qpn = pair.qpn = queue.number;
        completions.ncqes = pair.tx_wq.nwqes = 1 << shape.depth_log;
        completions.cqe = const_cast<halyard_u64 *>(queue.entry);
        completions.prod_idx = pair.tx_wq.prod_idx = &pair.mvars.tx_wq.prod_idx;
        completions.cons_idx = &pair.mvars.tx_wq.cons_idx;
        pair.ibuf = {2, heap + window.size - RESULT_BYTES, key.local, key.remote};
        pair.tx_wq.wqe = queue.blocks, pair.tx_wq.dbrec = queue.record, pair.tx_wq.bf = queue.doorbell;
        pair.tx_wq.cq = &completions;
    }

    nvshmemi_ibgda_device_state_t &ibgda = state.ibgda;
    ibgda.dci_map_type = ibgda.rc_map_type = NVSHMEMI_IBGDA_DEVICE_QP_MAP_TYPE_CTA;
    ibgda.num_exclusive_dcis = is_dc ? count : 0;
    ibgda.num_rc_per_pe = ibgda.num_default_rc_per_pe = is_dc ? 0 : count;
    ibgda.ndcts_per_pe = ibgda.num_devices_initialized = 1;
    ibgda.num_qp_groups = count, ibgda.num_requests_in_batch = 32, ibgda.log2_cumem_granularity = 30;
    ibgda.nic_buf_on_gpumem = !fleet.has(ours::Shape::IN_HOST);
    ibgda.support_half_av_seg = shape.vector_segments != 3, ibgda.may_skip_cst = true;
    ibgda.constmem.lkeys[0] = {key.local, reinterpret_cast<uint64_t>(heap + window.size)};
    ibgda.constmem.rkeys[PEER] = {key.remote, window.size};
    for (int rank = 0; rank < 2; rank++) memcpy(&ibgda.constmem.dcts[rank], fleet.port(0, 0)->vector, sizeof(mlx5_wqe_av));
    ibgda.globalmem.dcis = ibgda.globalmem.rcs = state.pairs;
    ibgda.globalmem.qp_group_switches = state.switches;

    state.job.mype = 1, state.job.npes = 2, state.job.heap_size = window.size;
    state.job.heap_base = state.heaps[PEER] = heap, state.job.peer_heap_base_remote = state.heaps;
}

} // namespace nvidia
