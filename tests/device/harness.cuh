// What lets one test run as kernels, when nvcc builds it, or as CPU threads, on any route.
//
//   PROGRAM [--fork N | --threads N] [--route NAME] [--last SETTING=VALUE] [CASE...]
//
// With neither of the first two options, it joins the job that launched it. `--route` names the route
// by which rank 0 must reach the last rank, and `--last` gives that rank a setting of its own.
// Each rank prints "rank R passed CASE".
//
// With the stand-in for libcuda preloaded, CPU threads play the kernels of a GPU, on a queued route.
#pragma once

#include <halyard/device.cuh>
#include <halyard/device.h>

#include <dlfcn.h>

#include <atomic>
#include <string>

#include "ranks.h"

using namespace halyard::device;

#define CALL(call) ((call) == HALYARD_OK ? (void)0 : FAIL("%s: %s", #call, halyard_device_last_error()))
#define CUDA(call)                                                                                     \
    ((call) == cudaSuccess ? (void)0 : FAIL("%s: %s", #call, cudaGetErrorString(cudaGetLastError())))

// What a kernel is given.
struct Scene {
    Handle handle;
    Window window, other;
    int rank, ranks, next, previous;
    u32 groups;
    u64 argument;
    // The line of an expectation that failed. It is in host memory.
    volatile int *failure;
};

// The body of a kernel, which each group runs. Groups share the contexts by turns.
#define KERNEL(name)                                                                               \
    struct name {                                                                                  \
        template <class G> static HALYARD_INLINE void run(const Scene &, const Context<G> &, G, u32); \
    };                                                                                             \
    template <class G>                                                                             \
    HALYARD_INLINE void name::run([[maybe_unused]] const Scene &s, [[maybe_unused]] const Context<G> &c, \
                                  [[maybe_unused]] G group, [[maybe_unused]] u32 id)

#define EXPECT(...) ((__VA_ARGS__) || *s.failure ? (void)0 : (void)(*s.failure = __LINE__))
#define OK(...) EXPECT((__VA_ARGS__) == Status::Ok)

// A value to send, which its receiver can work out too.
HALYARD_INLINE u64 mix(u64 first, u64 second, u64 third) {
    const u64 sum = ((first * 1000003 + second) * 1000033 + third + 1) * 0x9e3779b97f4a7c15;
    return sum ^ sum >> 29;
}

template <class Body, class G> HALYARD_INLINE void play(const Scene &s, G group, u32 id) {
    if (id < s.groups) Body::run(s, Context<G>(s.handle, id % s.handle.contexts, group), group, id);
}

#ifdef __CUDACC__

constexpr bool ON_GPU = true, WITH_DRIVER = true;
constexpr u32 BLOCK_SIZE = 128;

template <class Body, class G> __global__ void kernel(const __grid_constant__ Scene s) {
    play<Body>(s, G(), (blockIdx.x * BLOCK_SIZE + threadIdx.x) / G().size());
}

template <class G> constexpr u32 GROUP_SIZE = BLOCK_SIZE;
template <> constexpr u32 GROUP_SIZE<Warp> = 32;
template <> constexpr u32 GROUP_SIZE<Thread> = 1;

#else

constexpr bool ON_GPU = false;
inline const auto standin_bytes = (void *(*)(const void *, size_t))dlsym(RTLD_DEFAULT, "standin_bytes");
inline const bool WITH_DRIVER = standin_bytes;

// The scene with addresses that the CPU can use.
inline Scene for_cpu(Scene s) {
    const auto move = [](auto *&...pointers) {
        const auto seen = [](auto *at) {
            return at && standin_bytes(at, 1) ? decltype(at)(standin_bytes(at, 1)) : at;
        };
        ((pointers = seen(pointers)), ...);
    };
    if (WITH_DRIVER) {
        move(s.handle.peers, s.handle.cells, s.handle.queues, s.handle.state);
        move(s.window.local, s.window.peers, s.other.local, s.other.peers);
    }
    return s;
}

// CPU threads that make calls together, in the place of a warp or a block.
struct Crew {
    struct Shared {
        pthread_barrier_t barrier;
        u64 values[3];
    };
    Shared *shared;
    u32 index, count;

    u32 rank() const { return index; }
    u32 size() const { return count; }
    void sync() const { count > 1 && pthread_barrier_wait(&shared->barrier); }
    u32 greatest(u32 value) const { return greatest_of(value); }
    u64 broadcast(u64 value) const { return greatest_of(index == 0 ? value : 0); }

    __attribute__((noinline)) u64 greatest_of(u64 value) const {
        shared->values[index] = value;
        sync();
        for (u32 i = 0; i < count; i++) value = std::max(value, shared->values[i]);
        return sync(), value;
    }
};

struct Warp;
using Block = Warp;
template <class G> constexpr u32 GROUP_SIZE = 3;
template <> constexpr u32 GROUP_SIZE<Thread> = 1;

#endif

KERNEL(Reset) {
    HALYARD_ROLLED for (u32 i = 0; i < s.handle.signals; i++) OK(c.reset_signal(i));
    HALYARD_ROLLED for (u32 i = 0; i < s.handle.counters; i++) OK(c.reset_counter(i));
}

// One rank of a test.
class Rig {
  public:
    halyard_communicator communicator;
    Scene scene = {};
    // Its meeting is null under a launcher.
    Seat seat;

    Rig(Seat own, const char *setting = nullptr) : seat(own) {
        const char *settings[] = {setting, nullptr};
        halyard_device_options options = this->options();
        options.settings = settings;
        CALL(halyard_device_open(&options, &communicator));
        CALL(halyard_device_get_handle(communicator, &scene.handle));
        const int rank = scene.rank = scene.handle.rank, ranks = scene.ranks = scene.handle.ranks;
        scene.next = (rank + 1) % ranks, scene.previous = (rank + ranks - 1) % ranks;
#ifdef __CUDACC__
        CUDA(cudaHostAlloc((void **)&scene.failure, sizeof(int), cudaHostAllocMapped));
        CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
#else
        scene.failure = &failure_;
#endif
        *scene.failure = 0;
    }

    halyard_device_options options() {
        halyard_device_options options = {};
        options.size = sizeof options, options.gpu = WITH_DRIVER ? 0 : HALYARD_DEVICE_CPU;
        if (seat.meeting) {
            options.all_gather = Seat::all_gather, options.argument = &seat;
            options.rank = seat.rank, options.ranks = seat.meeting->ranks;
        }
        return options;
    }

    u32 route_to(int rank) const {
        u32 route;
        return CALL(halyard_device_route(communicator, rank, &route)), route;
    }

    void meet() const { CALL(halyard_device_barrier(communicator)); }

    void allocate(u64 bytes, halyard_placement placement = HALYARD_IN_GPU) {
        CALL(halyard_device_allocate(communicator, bytes, placement, &scene.window));
    }

    // Starts a kernel of `groups` groups of the kind `G`.
    template <class Body, class G = Thread> void start(u32 groups = 1, u64 argument = 0) {
        scene.groups = groups, scene.argument = argument;
        constexpr u32 size = GROUP_SIZE<G>;
#ifdef __CUDACC__
        kernel<Body, G><<<(groups * size + BLOCK_SIZE - 1) / BLOCK_SIZE, BLOCK_SIZE, 0, stream>>>(scene);
        CUDA(cudaPeekAtLastError());
#else
        crews_.resize(groups);
        for (Crew::Shared &crew : crews_) pthread_barrier_init(&crew.barrier, nullptr, size);
        running_ = groups * size;
        for (u32 i = 0; i < groups * size; i++) {
            threads_.emplace_back([this, i, s = for_cpu(scene)] {
                play<Body>(s, Crew{&crews_[i / size], i % size, size}, i / size);
                running_--;
            });
        }
#endif
    }

    // Waits for the kernel, and exits if an expectation fails.
    void finish() {
        while (is_running() && !*scene.failure) usleep(500);
        if (const int line = *scene.failure) {
            const bool faulted = halyard_device_check(communicator, nullptr) != HALYARD_OK;
            fprintf(stderr, "rank %d: line %d failed; %s\n", scene.rank, line,
                    faulted ? halyard_device_last_error() : "no call did");
            for (halyard_device_abort(communicator); is_running();) usleep(500);
            _exit(1);
        }
    }

    template <class Body, class G = Thread> void run(u32 groups = 1, u64 argument = 0) {
        start<Body, G>(groups, argument), finish();
    }

    // Collective. Frees the window, and zeroes signals and counters.
    void clean_up() {
        CALL(halyard_device_check(communicator, nullptr));
        CALL(halyard_device_free(communicator, &scene.window));
        run<Reset>(), meet();
    }

    void close() {
        if (communicator) CALL(halyard_device_close(communicator));
        communicator = nullptr;
    }

#ifdef __CUDACC__
    cudaStream_t stream;

    bool is_running() {
        const cudaError_t state = cudaStreamQuery(stream);
        return state == cudaErrorNotReady || (CUDA(state), false);
    }
#else
    bool is_running() {
        for (; !running_ && !threads_.empty(); threads_.pop_back()) threads_.back().join();
        return !threads_.empty();
    }

  private:
    std::vector<Crew::Shared> crews_;
    std::vector<std::thread> threads_;
    std::atomic<u32> running_ = 0;
    volatile int failure_;
#endif
};

// Fails unless the rank's fault is of this class and says `words`. Then it forgets the fault.
inline halyard_device_fault expect_fault(Rig &rig, halyard_status status, const std::string &words) {
    halyard_device_fault fault;
    const halyard_status found = halyard_device_check(rig.communicator, &fault);
    if (found != status || !strstr(halyard_device_last_error(), words.c_str()))
        FAIL("wanted \"%s\", and got %d: %s", words.c_str(), found, halyard_device_last_error());
    CALL(halyard_device_recover(rig.communicator));
    return fault;
}

struct Case {
    const char *name;
    void (*run)(Rig &);
    // It runs only when it is named, since it needs some option or closes the communicator.
    bool on_request = false;
};

inline int run_cases(int count, char **arguments, const std::vector<Case> &cases) {
    // A kernel's first launch would otherwise wait for another rank's kernel in this process.
    setenv("CUDA_MODULE_LOADING", "EAGER", 0);
    int ranks = 0;
    bool as_threads = false;
    const char *last = nullptr;
    std::string route;
    std::vector<Case> chosen;
    for (int i = 1; i < count; i++) {
        const std::string word = arguments[i];
        const size_t earlier = chosen.size();
        for (const Case &one : cases)
            if (word == one.name) chosen.push_back(one);
        if (chosen.size() > earlier) continue;
        if (++i == count) FAIL("%s is no case, and no option with its value", word.c_str());
        if (word == "--route") route = arguments[i];
        else if (word == "--last") last = arguments[i];
        else if ((as_threads = word == "--threads") || word == "--fork") ranks = atoi(arguments[i]);
        else FAIL("there is no case or option %s", word.c_str());
    }
    if (chosen.empty())
        for (const Case &one : cases)
            if (!one.on_request) chosen.push_back(one);

    const auto body = [&](Seat seat) {
        Rig rig(seat, seat.rank == ranks - 1 ? last : nullptr);
        const u32 taken = rig.route_to(rig.scene.ranks - 1);
        const char *name = taken == DIRECT ? "direct" : taken == PROXY ? "proxy" : "mlx5";
        if (rig.scene.rank == 0 && !route.empty() && route != name) FAIL("the route is %s", name);
        for (const Case &one : chosen) {
            one.run(rig);
            printf("rank %d passed %s\n", rig.scene.rank, one.name), fflush(stdout);
        }
        rig.close();
    };
    ranks ? start_ranks(ranks, as_threads, body) : body({nullptr, 0});
    return 0;
}
