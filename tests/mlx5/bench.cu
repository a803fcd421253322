// The GPU's side of posting: Halyard beside NVIDIA's IBGDA header, on queues of the same kind.
//
// The model is paused while a kernel is timed, and the queues are deep enough for all that it posts.
// Each figure is the mean of interleaved rounds, after one round whose payloads are checked. Each round
// takes another block and queue, since the distance from an SM to an address changes a time by a fifth.
#define NDEBUG
#include "nvidia.cuh"

#include "model.cuh"

#include <algorithm>

namespace {

constexpr u32 QUEUES = nvidia::MOST_QUEUES, WORDS = 8192, ROUNDS = 32;
// The window has a source of WORDS words, as many for each queue, and a signal.
constexpr u64 SIGNAL = (1 + QUEUES) * WORDS * 8, SIZE = SIGNAL + 4096;

enum Kind { VALUE, PUT, PUT_AND_SIGNAL };

struct Theirs {
    char *heap;

    __device__ explicit Theirs(const Scene &s) : heap(static_cast<char *>(s.window.local)) {}
    // The header is empty in the compiler's pass for the host.
    template <Kind K> __device__ void send([[maybe_unused]] u64 to, [[maybe_unused]] u64 from, [[maybe_unused]] u64 value) const {
#ifdef __CUDA_ARCH__
        constexpr threadgroup_t ONE = NVSHMEMI_THREADGROUP_THREAD;
        if (K == VALUE) nvshmemi_ibgda_rma_p(heap + to, value, nvidia::PEER);
        if (K == PUT) nvshmemi_ibgda_rma_nbi<ONE, NVSHMEMI_OP_PUT>(heap + to, heap + from, 8, nvidia::PEER, NVSHMEMX_QP_DEFAULT, nullptr);
        if (K == PUT_AND_SIGNAL)
            nvshmemi_ibgda_put_signal<ONE>(heap + to, heap + from, 8, heap + SIGNAL, 1, NVSHMEMI_AMO_SIGNAL_ADD, nvidia::PEER, true);
#endif
    }
    __device__ void quiet() const {
#ifdef __CUDA_ARCH__
        bool shared;
        ibgda_quiet(ibgda_get_qp(nvidia::PEER, &shared));
#endif
    }
};

struct Ours {
    const Scene &s;
    const Context<Thread, MLX5> c;
    const Remote heap;

    __device__ explicit Ours(const Scene &s) : s(s), c(s.handle, blockIdx.x), heap(c.at(s.window, 0)) {}
    template <Kind K> __device__ void send(u64 to, u64 from, u64 value) const {
        if (K == VALUE) c.put_value(heap + to, value);
        if (K == PUT) c.start_put(heap + to, local(s.window, from), 8);
        if (K == PUT_AND_SIGNAL) c.start_put(heap + to, local(s.window, from), 8, increment(heap + SIGNAL));
    }
    __device__ void quiet() const { c.quiet(); }
};

__device__ unsigned long long started, ended;
__device__ nvidia::State state;

// The blocks from `first` on post. With a `stride` of 1 neighbours' words are adjacent.
template <class Client, Kind K> __global__ void post(const __grid_constant__ Scene s, u32 first, u32 count, u32 stride) {
    if (blockIdx.x < first) return;
    const Client client(s);
    if (threadIdx.x % 32 == 0) atomicMin(&started, now());
    HALYARD_ROLLED for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
        const u32 word = i * stride % WORDS;
        client.template send<K>(((1 + blockIdx.x) * WORDS + word) * 8, word * 8, ~word);
    }
    if (threadIdx.x % 32 == 0) atomicMax(&ended, now());
}

template <class Client> __global__ void drain(const __grid_constant__ Scene s) { Client(s).quiet(); }

__global__ void lend(const __grid_constant__ Scene s) { nvidia::borrow(state, s.handle, s.window, QUEUES, QUEUES); }

struct Load {
    const char *name;
    u32 queues, threads, count, stride;
};

template <class Client, Kind K> double microseconds(Rig &rig, const Load &load, u32 count, u32 round = 0) {
    const u32 skipped = std::min(round, QUEUES - load.queues), blocks = skipped + load.queues;
    unsigned long long first = ~0ull, last;
    CUDA(cudaMemcpyToSymbol(started, &first, sizeof first));
    model::set("pause", 1);
    post<Client, K><<<blocks, load.threads>>>(rig.scene, skipped, count, load.stride);
    CUDA(cudaDeviceSynchronize());
    model::set("pause", 0);
    drain<Client><<<blocks, 1>>>(rig.scene);
    // A copy that waited behind the kernel would hold up the model's, for which the kernel waits.
    CUDA(cudaDeviceSynchronize());
    CUDA(cudaMemcpyFromSymbol(&first, started, sizeof first));
    CUDA(cudaMemcpyFromSymbol(&last, ended, sizeof last));
    CALL(halyard_device_check(rig.communicator, nullptr));
    return (last - first) / 1e3;
}

template <class Client, Kind K> void verify(Rig &rig, const Load &load) {
    const u32 count = std::max(load.threads, 64u);
    std::vector<u64> words(SIZE / 8);
    for (u32 word = 0; word < WORDS; word++) words[word] = ~word;
    CUDA(cudaMemcpy(rig.scene.window.local, words.data(), SIZE, cudaMemcpyDefault));
    model::set("discard", 0), microseconds<Client, K>(rig, load, count), model::set("discard", 1);
    CUDA(cudaMemcpy(words.data(), rig.scene.window.local, SIZE, cudaMemcpyDefault));
    for (u32 queue = 0; queue < load.queues; queue++)
        for (u32 i = 0; i < count; i++) REQUIRE(words[(1 + queue) * WORDS + i * load.stride % WORDS] == ~(i * load.stride % WORDS));
    REQUIRE(words[SIGNAL / 8] == (K == PUT_AND_SIGNAL ? count : 0));
}

template <class Client, Kind K> int registers() {
    cudaFuncAttributes attributes;
    return CUDA(cudaFuncGetAttributes(&attributes, post<Client, K>)), attributes.numRegs;
}

template <Kind K> void compare(Rig &rig, const Load &load) {
    verify<Ours, K>(rig, load), verify<Theirs, K>(rig, load);
    double ours = 0, theirs = 0;
    for (u32 round = 0; round < ROUNDS; round++) {
        ours += microseconds<Ours, K>(rig, load, load.count, round) / ROUNDS;
        theirs += microseconds<Theirs, K>(rig, load, load.count, round) / ROUNDS;
    }
    const auto figure = [&](double time) { return load.threads == 1 ? time / load.count : load.queues * load.count / time; };
    printf("%-34s %-4s %8.2f %8.2f %6.2fx %5d %4d\n", load.name, load.threads == 1 ? "us" : "M/s", figure(ours),
           figure(theirs), theirs / ours, registers<Ours, K>(), registers<Theirs, K>());
}

void posting(Rig &rig) {
    rig.close();
    halyard_device_options options = rig.options();
    const char *settings[] = {"HALYARD_MLX5_DEPTH=32768", "HALYARD_MLX5_PLACEMENT=gpu", "HALYARD_MLX5_DOORBELL=gpu", nullptr};
    options.settings = settings, options.contexts = 2 * QUEUES;
    CALL(halyard_device_open(&options, &rig.communicator));
    CALL(halyard_device_get_handle(rig.communicator, &rig.scene.handle));
    rig.allocate(SIZE);
    lend<<<1, 1>>>(rig.scene);
    static nvidia::State copy;
    CUDA(cudaMemcpyFromSymbol(&copy, state, sizeof copy));
    CUDA(cudaMemcpyToSymbol(nvshmemi_ibgda_device_state_d, &copy.ibgda, sizeof copy.ibgda));
    CUDA(cudaMemcpyToSymbol(nvshmemi_device_state_d, &copy.job, sizeof copy.job));

    printf("%-39s %8s %8s %7s %10s\n", "8-byte puts", "Halyard", "NVIDIA", "faster", "registers");
    compare<VALUE>(rig, {"issue a value", 1, 1, 2048, 3});
    compare<PUT>(rig, {"issue from memory", 1, 1, 2048, 3});
    compare<PUT_AND_SIGNAL>(rig, {"issue with a signal", 1, 1, 2048, 3});
    compare<VALUE>(rig, {"one warp", 1, 32, WORDS, 3});
    compare<VALUE>(rig, {"one warp, adjacent words", 1, 32, WORDS, 1});
    compare<VALUE>(rig, {"eight warps on one queue", 1, 256, WORDS, 3});
    compare<VALUE>(rig, {"64 queues, a warp on each", QUEUES, 32, WORDS, 3});
}

} // namespace

int main(int count, char **arguments) { return run_cases(count, arguments, {{"posting", posting}}); }
