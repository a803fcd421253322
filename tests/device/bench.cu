// The benchmarks of bench.cuh on Halyard, and those of the proxy: bench direct | masked | proxy | bare
#include <cuda.h>

#include "bench.cuh"
#include "harness.cuh"

using namespace bench;

namespace {

template <u32 Routes> struct LinkBy {
    Context<Thread, Routes> context;
    Remote there, signal;
    Local here;

    __device__ void put_and_signal(Word to, Word from, Word count) const {
        context.start_put(there + 8 * to, here + 8 * from, 8, set(signal, count));
    }
    __device__ void value_and_signal(Word to, Word value, Word count) const {
        context.put_value(there + 8 * to, value, there.pointer() ? set(signal, count) : increment(signal));
    }
    __device__ void put_after_signal(Word at, Word from) const {
        context.start_put(there + 8 * (at + 1), here + 8 * from, 8, set(there + 8 * at, 1), {Scope::System});
    }
    __device__ bool await_signal_at(Word at) const {
        return context.wait_signal(here + 8 * at, 1) == Status::Ok;
    }
    __device__ void value(Word to, Word value, const Options &options = {}) const {
        context.put_value(there + 8 * to, value, {}, options);
    }
    __device__ bool await_signal(Word count) const { return context.wait_signal(0, count) == Status::Ok; }
    __device__ bool await_word(Word at) const {
        const Word *word = reinterpret_cast<Word *>(here.pointer) + at;
        return context.wait_until([&] { return load_relaxed(word, Scope::System) != 0; }) == Status::Ok;
    }
    __device__ void start_put(Word to, Word from) const {
        context.start_put(there + 8 * to, here + 8 * from, 8);
    }
    __device__ void start_put_by_block(Word to, Word from, Word words) const {
        context.with(Block()).start_put(there + 8 * to, here + 8 * from, 8 * words);
    }
    __device__ void quiet() const { context.quiet(); }
};

template <u32 Routes> struct NetBy {
    int rank;
    Word *memory;
    Handle handle;
    Window window;

    explicit NetBy(const Scene &s)
        : rank(s.rank), memory((Word *)s.window.local), handle(s.handle), window(s.window) {}

    __device__ __forceinline__ LinkBy<Routes> link(u32 index) const {
        const Context<Thread, Routes> context(handle, index);
        return {context, context.at(window, 1 - rank), context.signal_at(1 - rank, 0), local(window)};
    }
};

// With every route, as kernels are compiled by default.
using Net = NetBy<ALL_ROUTES>;

// The time ends before the quiet, and the ring has room for all.
template <bool Exclusive> __global__ void issue(Net net, Word count) {
    const auto link = net.link(0);
    Options options;
    options.exclusive = Exclusive;
    note(started);
    for (Word i = 0; i < count; i++) link.value(HALF + i, payload(net.rank, i), options);
    note(ended);
    link.quiet();
}

// No two words are adjacent, so the proxy cannot join them.
__global__ void scatter(Net net, Word count) {
    const auto link = net.link(blockIdx.x);
    note(started);
    for (Word i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        link.value(HALF + 2 * i + 1, payload(net.rank, 2 * i + 1));
    link.quiet();
    note(ended);
}

void proxy_figures(Rig &rig) {
    const Seat &seat = rig.seat;
    const Net net(rig.scene);
    Word signalled = 0;
    const auto rate = [&](const Net &to, Word count) {
        return count / time(seat, to, count, 2, [&] { if (to.rank == 0) scatter<<<4, 128>>>(to, count); });
    };
    report(seat, "round_trip_us", round_trip<VALUE_ALONE>(seat, net, 2000, signalled));
    report(seat, "signal_round_trip_us", round_trip<VALUE_AND_SIGNAL>(seat, net, 2000, signalled));
    constexpr Word ISSUED = 4096;
    const auto issuing = [&](void (*kernel)(Net, Word)) {
        return time(seat, net, ISSUED, 1, [&] { if (net.rank == 0) kernel<<<1, 1>>>(net, ISSUED); }) / ISSUED;
    };
    report(seat, "issue_us", issuing(issue<false>));
    report(seat, "exclusive_issue_us", issuing(issue<true>));
    report(seat, "gpu_puts_M/s", rate(net, 1 << 15));
    report(seat, "long_put_GB/s", bandwidth(seat, net, 4, 1));
    rig.allocate(BYTES, HALYARD_IN_HOST);
    report(seat, "host_puts_M/s", rate(Net(rig.scene), 1 << 21));
}

template <class Ready> __device__ bool poll(Ready ready) {
    for (u32 polls = 0; polls < 1 << 24; polls++)
        if (ready()) return true;
    return false;
}

// The yardstick of the proxy's round trip. A kernel writes a descriptor, a doorbell record and a
// doorbell to host memory, and a host thread writes the value straight to the peer's GPU memory.
struct Bare {
    struct Mailbox { volatile Word to, value, record, doorbell; };
    int rank;
    Word *memory;
    Mailbox *mailbox;

    __device__ Bare link(int) const { return *this; }
    __device__ void value(Word to, Word value) const {
        mailbox->to = to, mailbox->value = value, fence(Scope::System);
        mailbox->record = to, fence(Scope::System);
        mailbox->doorbell = to;
    }
    __device__ bool await_word(Word at) const {
        return poll([&] { return load_relaxed(memory + at, Scope::System) != 0; });
    }
    __device__ void quiet() const {}
};

// The floor of a direct round trip: a store, a release of the signal, and a loop of acquires.
struct Plain {
    int rank;
    Word *memory, *theirs, *signal, *their_signal;

    __device__ Plain link(int) const { return *this; }
    __device__ void put_and_signal(Word to, Word from, Word count) const {
        theirs[to] = memory[from], store_release(their_signal, count, Scope::Gpu);
    }
    __device__ bool await_signal(Word count) const {
        return poll([&] { return load_acquire(signal, Scope::Gpu) >= count; });
    }
    __device__ void quiet() const {}
};

__device__ Word *found[2];
__global__ void find_peer(Net net) {
    found[0] = net.link(0).there.pointer<Word>(), found[1] = net.link(0).signal.pointer<Word>();
}

void bare_figures(Rig &rig) {
    const Net net(rig.scene);
    Bare bare = {net.rank, net.memory, nullptr};
    decltype(&cuStreamWriteValue64) write;
    CUDA(cudaGetDriverEntryPointByVersion("cuStreamWriteValue64", (void **)&write, 12000, cudaEnableDefault));
    CUDA(cudaHostAlloc((void **)&bare.mailbox, sizeof *bare.mailbox, cudaHostAllocMapped));
    Word *peer[2];
    find_peer<<<1, 1>>>(net), settle();
    CUDA(cudaMemcpyFromSymbol(peer, found, sizeof peer));
    const Plain plain = {net.rank, net.memory, peer[0], (Word *)net.handle.cells, peer[1]};
    Word signalled = 0;
    report(rig.seat, "put_round_trip_us", round_trip<PUT_AND_SIGNAL>(rig.seat, plain, 10000, signalled));

    std::atomic<bool> done = false;
    std::thread engine([&, seen = bare.mailbox->doorbell]() mutable {
        for (CUDA(cudaSetDevice(0)); !done;) {
            if (bare.mailbox->doorbell == seen) continue;
            seen = bare.mailbox->doorbell;
            REQUIRE(write(rig.stream, Word(plain.theirs + bare.mailbox->to), bare.mailbox->value, 0) == CUDA_SUCCESS);
        }
    });
    report(rig.seat, "round_trip_us", round_trip<VALUE_ALONE>(rig.seat, bare, 2000, signalled));
    done = true, engine.join();
}

} // namespace

int main(int count, char **arguments) {
    const std::string which = count == 2 ? arguments[1] : "";
    REQUIRE(which == "direct" || which == "masked" || which == "proxy" || which == "bare");
    setenv("CUDA_MODULE_LOADING", "EAGER", 0);
    start_ranks(2, false, [&](Seat seat) {
        Rig rig(seat, which == "proxy" ? "HALYARD_DEVICE_ROUTES=proxy" : "HALYARD_DEVICE_ROUTES=direct");
        rig.allocate(BYTES);
        if (which == "direct") direct_figures(seat, Net(rig.scene));
        if (which == "masked") direct_figures(seat, NetBy<DIRECT>(rig.scene));
        if (which == "proxy") proxy_figures(rig);
        if (which == "bare") bare_figures(rig);
        CALL(halyard_device_check(rig.communicator, nullptr));
        rig.close();
    });
}
