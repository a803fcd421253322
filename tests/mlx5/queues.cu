// What only the mlx5 route has: small queues under crowds, and a NIC that stalls or fails.
#include "model.cuh"

namespace {

namespace mlx5 = detail::mlx5;

constexpr u32 CROWD = ON_GPU ? 1024 : 8, OPERATIONS = 300'000, ROUNDS = OPERATIONS / CROWD + 1;
constexpr u64 MINUTE_NS = 60'000'000'000;

mlx5::Shape shape_of(const Rig &rig) {
    mlx5::Shape shape;
    return memcpy(&shape, &rig.scene.handle.route_word, sizeof shape), shape;
}

template <class T> HALYARD_INLINE T seen_at(const Window &window, u64 offset) {
    return load_relaxed(reinterpret_cast<const T *>(local(window, offset).pointer), Scope::System);
}

// All put to their own rank through one queue, so each can see whether its quiet returned early.
// Every fourth round has neighbours' words adjacent, and in some only a part of each warp posts.
KERNEL(Throng) {
    const Context<G> one(s.handle, 0, group);
    const Remote words = one.at(s.window, s.rank);
    OK(one.quiet());
    HALYARD_ROLLED for (u32 round = 0; round < ROUNDS; round++) {
        const u64 offset = (u64(round) * CROWD + (round % 4 ? id * 37 % CROWD : id)) * 8;
        Options options;
        options.more = round % 7 == 3;
        const bool goes_first = round % 3 == 0 || mix(id, round, 0) % 3;
        HALYARD_ROLLED for (int turn = 0; turn < 2; turn++)
            if (goes_first != turn) OK(one.put_value(words + offset, mix(offset, 1, 0), {}, options));
        if (round % 64 == 0) OK(one.signal(increment(one.signal_at(s.next, 0))));
        if (options.more ? round % 5 == 0 : mix(id, round, 1) % 61 == 0) {
            OK(one.quiet());
            EXPECT(seen_at<u64>(s.window, offset) == mix(offset, 1, 0));
        }
    }
    OK(one.quiet());
}

KERNEL(CountThrong) {
    u64 signals;
    OK(c.read_signal(0, signals));
    EXPECT(signals == (ROUNDS + 63) / 64 * CROWD);
    for (u64 offset = id * 8; offset < s.window.size; offset += CROWD * 8)
        EXPECT(seen_at<u64>(s.window, offset) == mix(offset, 1, 0));
}

void crowd(Rig &rig) {
    rig.allocate(u64(ROUNDS) * CROWD * 8);
    const long before = model::get("requests");
    rig.run<Throng>(CROWD), rig.meet();
    rig.run<CountThrong>(CROWD);
    // A 16-bit counter has wrapped several times.
    REQUIRE(model::get("requests") - before > OPERATIONS / 2);
    printf("%u puts took %ld requests, from %ld queues in GPU memory\n", ROUNDS * CROWD,
           model::get("requests") - before, model::get("gpu_queues"));
    rig.clean_up();
}

// The first `argument` threads store adjacent values.
template <class T, class C> HALYARD_INLINE void store_row(const Scene &s, const C &c, u32 id, u64 row) {
    const u64 offset = row + id * sizeof(T);
    if (id < s.argument) OK(c.put_value(c.at(s.window, s.rank, offset), T(mix(id, s.argument, 0))));
    OK(c.quiet());
    EXPECT(seen_at<T>(s.window, offset) == (id < s.argument ? T(mix(id, s.argument, 0)) : 0));
}

KERNEL(Rows) {
    const Context<G> one(s.handle, 0, group);
    store_row<unsigned char>(s, one, id, 1);
    store_row<unsigned short>(s, one, id, 514);
    store_row<u32>(s, one, id, 1028);
    store_row<u64>(s, one, id, 2056);
}

void adjacent_stores(Rig &rig) {
    rig.allocate(4096);
    const long before = model::get("requests");
    for (u64 width : {2, 3, 15, 16, 17, 31, 32}) rig.run<Rows>(32, width);
    if (ON_GPU) REQUIRE(model::get("requests") - before < 4 * (2 + 3 + 15 + 16 + 17 + 31 + 32) / 4);
    rig.clean_up();
}

constexpr u32 FLOODERS = 4;

KERNEL(Flood) {
    const Context<G> one(s.handle, 0, group);
    HALYARD_ROLLED for (u32 i = id; i < s.argument; i += FLOODERS)
        OK(one.atomic(Atomic::Add, one.at(s.window, s.next, i * 8), u64(i) + 1));
    OK(one.quiet());
}

KERNEL(CountFlood) {
    for (u32 i = 0; i < s.argument; i++) EXPECT(seen_at<u64>(s.window, i * 8) == i + 1);
}

// The model aborts on an overrun, and an add that landed twice would show.
void paused(Rig &rig) {
    const u64 count = 10 << shape_of(rig).depth_log;
    rig.allocate(count * 8);
    model::set("pause", 1);
    rig.start<Flood>(FLOODERS, count);
    usleep(100'000);
    REQUIRE(rig.is_running());
    model::set("pause", 0);
    rig.finish(), rig.meet();
    rig.run<CountFlood>(1, count);
    rig.clean_up();
}

KERNEL(Overflow) {
    Status status = Status::Ok;
    HALYARD_ROLLED while (status == Status::Ok) status = c.put_value(c.at(s.window, s.rank), u64(1));
    EXPECT(status == Status::TimedOut);
}

KERNEL(PutOne) {
    OK(c.put_value(c.at(s.window, s.rank), s.argument));
    OK(c.quiet());
    EXPECT(seen_at<u64>(s.window, 0) == s.argument);
}

// A poster that finds no room gives up in time, and the queue serves again after a recovery.
void stalled(Rig &rig) {
    rig.allocate(8);
    CALL(halyard_device_set_timeout(rig.communicator, 20'000'000));
    model::set("pause", 1), rig.run<Overflow>(), model::set("pause", 0);
    expect_fault(rig, HALYARD_TIMED_OUT, "waiting for room in its queue");
    CALL(halyard_device_set_timeout(rig.communicator, MINUTE_NS));
    rig.run<PutOne>(1, 7);
    rig.clean_up();
}

KERNEL(FetchInVain) {
    u64 value;
    EXPECT(c.get_value(c.at(s.window, s.rank), value) == Status::TimedOut);
}

KERNEL(CountTaken) {
    u64 taken = 0;
    for (auto &slot : s.handle.queues->fetches) taken += load_relaxed(&slot.taken, Scope::Gpu);
    EXPECT(taken == s.argument);
}

// The word for the result of a fetch that was given up serves no other until that result has come.
void abandoned_fetch(Rig &rig) {
    rig.allocate(8);
    const long before = model::get("completions");
    CALL(halyard_device_set_timeout(rig.communicator, 20'000'000));
    model::set("pause", 1), rig.run<FetchInVain>();
    expect_fault(rig, HALYARD_TIMED_OUT, "timed out");
    rig.run<CountTaken>(1, 1), model::set("pause", 0);
    while (model::get("completions") == before) usleep(1000);
    CALL(halyard_device_recover(rig.communicator));
    rig.run<CountTaken>(1, 0);
    CALL(halyard_device_set_timeout(rig.communicator, MINUTE_NS));
    rig.clean_up();
}

KERNEL(Batch) {
    Options options;
    options.more = true, options.counter = 0;
    HALYARD_ROLLED for (u32 i = 0; i < 20; i++)
        OK(c.start_put(c.at(s.window, s.rank, 1024 + 16 * i), local(s.window, 16 * i), 16, {}, options));
    OK(c.wait_counter(0, 20));
    // The first quiet drains the queue, and the second finds it idle.
    OK(c.quiet()), OK(c.quiet());
    EXPECT(load_relaxed(mlx5::Fleet::of(s.handle, 0).queues()->busy, Scope::Gpu) == 0);
}

// It must come first, and alone on its rank: no other doorbell may be on its way.
void batched(Rig &rig) {
    rig.allocate(4096);
    const long before = model::get("doorbells");
    rig.run<Batch>();
    REQUIRE(model::get("doorbells") - before <= 2);
    rig.clean_up();
}

KERNEL(Handover) {
    u64 fetched;
    OK(c.put_value(c.at(s.window, s.next), u64(11), increment(c.signal_at(s.next, 0))));
    OK(c.wait_signal(0, 1, {s.previous}));
    EXPECT(seen_at<u64>(s.window, 0) == s.argument);
    if (s.argument == 0) return;
    OK(c.get_value(c.at(s.window, s.rank), fetched));
    EXPECT(fetched == 11);
}

// The model holds writes back until a DUMP, so without one the signal comes before its data.
void late_writes(Rig &rig) {
    const bool dumps = shape_of(rig).flags & mlx5::Shape::DUMPS;
    rig.allocate(8);
    model::set("late", 60'000), rig.meet();
    rig.run<Handover>(1, dumps ? 11 : 0);
    rig.meet(), model::set("late", 0);
    rig.clean_up();
}

// `argument` says how it waits for a put that fails.
KERNEL(Doomed) {
    const Context<G> own(s.handle, s.argument, group);
    Options options;
    options.counter = s.argument;
    OK(own.start_put(own.at(s.window, s.next), local(s.window), 64, {}, options));
    if (s.argument == 0) EXPECT(own.quiet() == Status::Failed);
    if (s.argument == 1) EXPECT(own.wait_counter(1, 1) == Status::Failed);
}

// A DC queue serves again. An RC one goes on failing, but holds up no other.
KERNEL(Aftermath) {
    OK(c.quiet_all());
    const Status status = c.put(c.at(s.window, s.next), local(s.window), 64);
    EXPECT(status == (mlx5::Fleet::of(s.handle, 0).shape().vector_segments ? Status::Ok : Status::Failed));
}

KERNEL(Unanswered) { EXPECT(c.wait_signal(0, 1, {ANY_RANK, 1'000'000}) == Status::TimedOut); }

KERNEL(Ask) { OK(Context<G>(s.handle, 2, group).put_value(c.at(s.window, s.next), 1)); }

KERNEL(Bystander) {
    OK(c.put_value(c.at(s.window, s.next), 1));
    OK(c.put_value(c.at(s.window, s.rank), 1));
}

KERNEL(Flushed) { EXPECT(c.quiet() == Status::Failed); }

// Has the next request fail, and gives the completions so far. The model counts one only after it
// has shown it, but a switch waits for that.
long doom_next_request() { return model::set("fail_request", 1), model::get("completions"); }

// The entry is overwritten for a request to a sound rank, which must not get the blame.
void flush_on_dc(Rig &rig) {
    const long before = doom_next_request();
    rig.run<Bystander>();
    while (model::get("completions") < before + 2) usleep(1000);
    rig.run<Flushed>();
    REQUIRE(expect_fault(rig, HALYARD_SYSTEM, "fail; the NIC reports syndrome 0x05").peer == ANY_RANK);
}

// It needs two ranks in processes of their own, and leaves queues failed.
void error_completion(Rig &rig) {
    rig.allocate(4096);
    const std::string why = "the NIC reports syndrome 0x15";
    for (u64 how = 0; how < 2 && rig.scene.rank == 0; how++) {
        doom_next_request();
        rig.run<Doomed>(1, how);
        REQUIRE(expect_fault(rig, HALYARD_SYSTEM, "fail at rank 1; " + why).peer == 1);
    }
    if (rig.scene.rank == 0 && shape_of(rig).vector_segments) flush_on_dc(rig);
    if (rig.scene.rank == 0) {
        const long before = doom_next_request();
        rig.run<Ask>();
        while (model::get("completions") == before) usleep(1000);
        rig.run<Unanswered>();
        expect_fault(rig, HALYARD_TIMED_OUT, "in context 2 had failed: " + why);
        rig.run<Aftermath>();
        CALL(halyard_device_recover(rig.communicator));
        rig.run<PutOne>(1, 7);
    }
    rig.meet();
}

#ifdef __CUDACC__
// The NIC works on while the program captures a graph, and each replay posts anew.
void captured(Rig &rig) {
    rig.allocate(8);
    const long before = model::get("completions");
    model::set("pause", 1), rig.start<PutOne>(1, 7);
    CUDA(cudaStreamBeginCapture(rig.stream, cudaStreamCaptureModeGlobal));
    model::set("pause", 0), rig.start<PutOne>(1, 9);
    while (model::get("completions") == before) usleep(1000);
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CUDA(cudaStreamEndCapture(rig.stream, &graph));
    rig.finish();
    CUDA(cudaGraphInstantiate(&replay, graph));
    for (int round = 0; round < 3; round++) {
        rig.run<PutOne>(1, 7);
        CUDA(cudaGraphLaunch(replay, rig.stream)), rig.finish();
    }
    REQUIRE(model::get("completions") >= before + 7);
    rig.clean_up();
}
#endif

} // namespace

int main(int count, char **arguments) {
    return run_cases(count, arguments, {
        {"batched", batched},
        {"adjacent_stores", adjacent_stores},
        {"paused", paused},
        {"stalled", stalled},
        {"abandoned_fetch", abandoned_fetch},
        {"crowd", crowd, true},
        {"late_writes", late_writes, true},
        {"error_completion", error_completion, true},
#ifdef __CUDACC__
        {"captured", captured},
#endif
    });
}
