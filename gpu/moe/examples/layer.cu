// A mixture-of-experts layer in a CUDA graph: FP8 out, BF16 back. Each expert is a multiplication.
//
//   nvcc -arch=native layer.cu $(pkg-config --cflags --libs halyard-moe) -o layer
//   halyard run -n 2 ./layer
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <halyard/moe.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <vector>

constexpr uint32_t TOKENS = 24, HIDDEN = 1280, EXPERTS = 48, TOP_K = 4, GROUPS = HIDDEN / 128;
constexpr halyard_moe_shape SHAPE = {TOKENS, HIDDEN, EXPERTS};

void stop_if(bool failed, const char *why) {
    if (failed) fprintf(stderr, "%s\n", why), exit(1);
}

void check(halyard_status status) { stop_if(status != HALYARD_OK, halyard_moe_last_error()); }
void check(cudaError_t error) { stop_if(error != cudaSuccess, cudaGetErrorString(error)); }

template <class T> T *on_gpu(size_t count, const T *values = nullptr) {
    T *memory;
    check(cudaMalloc(&memory, count * sizeof(T)));
    if (values) check(cudaMemcpy(memory, values, count * sizeof(T), cudaMemcpyHostToDevice));
    return memory;
}

// The grid is the capacity by this rank's experts, and a block takes a row.
__global__ void run_experts(halyard_moe_dispatch_arguments in, int first_expert, __nv_bfloat16 *outputs) {
    const int row = blockIdx.x, expert = blockIdx.y, capacity = gridDim.x;
    if (row >= in.counts[expert]) return;
    for (uint32_t channel = threadIdx.x; channel < HIDDEN; channel += blockDim.x) {
        const size_t at = size_t(expert * capacity + row) * HIDDEN + channel;
        const float scale = static_cast<float *>(in.scales)[(expert * GROUPS + channel / 128) * capacity + row];
        outputs[at] = float(static_cast<__nv_fp8_e4m3 *>(in.output)[at]) * scale * (first_expert + expert + 1);
    }
}

int main() {
    halyard_device_options options = {};
    options.size = sizeof options, options.gpu = HALYARD_DEVICE_BY_RANK;
    halyard_moe_buffer buffer;
    int rank, ranks, gpu;
    size_t routing_bytes;
    check(halyard_moe_open(&options, &SHAPE, 0, &buffer));
    check(halyard_moe_identify(buffer, &rank, &ranks, &gpu));
    check(halyard_moe_sizes(SHAPE, ranks, nullptr, &routing_bytes));
    check(cudaSetDevice(gpu));
    const uint32_t local = EXPERTS / ranks, capacity = ranks * TOKENS;

    std::vector<__nv_bfloat16> x(TOKENS * HIDDEN), y(x.size());
    std::vector<int64_t> ids(TOKENS * TOP_K);
    std::vector<float> weights(ids.size());
    for (size_t i = 0; i < x.size(); i++) x[i] = 1.5f + sinf(i + rank);
    for (size_t i = 0; i < ids.size(); i++) ids[i] = (i * 13 + rank) % EXPERTS, weights[i] = 1.f / (i % TOP_K + 2);

    halyard_moe_dispatch_arguments dispatch = {};
    dispatch.size = sizeof dispatch, dispatch.shape = SHAPE, dispatch.format = HALYARD_MOE_FP8;
    dispatch.tokens = TOKENS, dispatch.input = on_gpu(x.size(), x.data());
    dispatch.top_k = TOP_K, dispatch.ids = on_gpu(ids.size(), ids.data());
    dispatch.output = on_gpu<__nv_fp8_e4m3>(local * capacity * HIDDEN);
    dispatch.scales = on_gpu<float>(local * GROUPS * capacity);
    dispatch.counts = on_gpu<int32_t>(local), dispatch.routing = on_gpu<char>(routing_bytes);

    halyard_moe_combine_arguments combine = {};
    combine.size = sizeof combine, combine.shape = SHAPE, combine.tokens = TOKENS, combine.top_k = TOP_K;
    combine.ids = dispatch.ids, combine.routing = dispatch.routing;
    combine.weights = on_gpu(weights.size(), weights.data()), combine.output = on_gpu<__nv_bfloat16>(y.size());

    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t layer;
    halyard_moe_pending pending;
    void *outputs;
    check(cudaStreamCreate(&stream));
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    check(halyard_moe_dispatch(buffer, &dispatch, stream, &pending));
    // Other work could go here, while the tokens travel.
    check(halyard_moe_receive(buffer, pending, stream));
    check(halyard_moe_outputs(buffer, SHAPE, stream, &outputs));
    run_experts<<<dim3(capacity, local), 256, 0, stream>>>(dispatch, rank * local,
                                                           static_cast<__nv_bfloat16 *>(outputs));
    combine.input = outputs;
    check(halyard_moe_combine(buffer, &combine, stream, nullptr));
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&layer, graph));

    for (int step = 0; step < 3; step++) check(cudaGraphLaunch(layer, stream));
    check(cudaMemcpy(y.data(), combine.output, y.size() * sizeof y[0], cudaMemcpyDeviceToHost));
    check(halyard_moe_check(buffer, nullptr));
    for (size_t i = 0; i < y.size(); i++) {
        float expected = 0;
        for (size_t at = i / HIDDEN * TOP_K; at < (i / HIDDEN + 1) * TOP_K; at++)
            expected += float(x[i]) * (ids[at] + 1) * weights[at];
        stop_if(!(fabsf(float(y[i]) - expected) <= expected / 12), "a sum is off by more than FP8 explains");
    }
    printf("rank %d: the layer agrees with the host's\n", rank);
    check(halyard_moe_close(buffer));
}
