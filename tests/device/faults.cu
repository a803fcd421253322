// What ends a call that cannot succeed, and what the host then learns. It needs two ranks or more.
#include "harness.cuh"

namespace {

constexpr u64 BRIEF_NS = 20'000'000, SIZE = 4096;

std::string rank_name(int rank) { return "rank " + std::to_string(rank); }

KERNEL(Greet) {
    OK(c.put_value(c.at(s.window, s.next), s.rank + s.argument, add(c.signal_at(s.next, 7), 2)));
    OK(c.wait_next(7, 2, {s.previous}));
    EXPECT(*static_cast<u64 *>(s.window.local) == s.previous + s.argument);
    OK(c.barrier(world(s.handle)));
    OK(c.quiet());
}

// `argument` is the status that must end the wait.
KERNEL(AwaitInVain) { EXPECT(c.wait_signal(7, 3, {s.previous}) == Status(s.argument)); }

KERNEL(GiveUpEarly) {
    const Wait brief = {ANY_RANK, BRIEF_NS};
    const Status status = s.argument == 0   ? c.wait_counter(3, 1, brief)
                          : s.argument == 1 ? c.wait_signal(local(s.window, 64), 1, brief)
                                            : c.wait_until([&] { return group.rank() != 1; }, brief);
    EXPECT(status == Status::TimedOut);
}

void silent_peer(Rig &rig) {
    rig.allocate(SIZE);
    rig.run<Greet>(1, 100);
    CALL(halyard_device_set_timeout(rig.communicator, BRIEF_NS));
    rig.run<AwaitInVain, Warp>(3, u64(Status::TimedOut));
    const std::string from = rank_name(rig.scene.previous);
    const halyard_device_fault fault = expect_fault(
        rig, HALYARD_TIMED_OUT, "timed out waiting for signal 7 from " + from + ": expected 3, saw 2");
    REQUIRE(fault.status == HALYARD_DEVICE_TIMED_OUT && fault.subject == HALYARD_DEVICE_SIGNAL);
    REQUIRE(fault.rank == rig.scene.rank && fault.peer == rig.scene.previous);
    REQUIRE(fault.index == 7 && fault.expected == 3 && fault.seen == 2);
    CALL(halyard_device_set_timeout(rig.communicator, 60'000'000'000));

    const char *subjects[] = {"counter 3", "offset 64 of window 1", "a condition"};
    for (u64 i = 0; i < 3; i++) {
        rig.run<GiveUpEarly, Warp>(1, i);
        expect_fault(rig, HALYARD_TIMED_OUT, subjects[i]);
    }
    rig.meet();
    rig.run<Greet>(1, 200);
    rig.clean_up();
}

void aborted(Rig &rig) {
    rig.allocate(SIZE);
    rig.start<AwaitInVain, Warp>(3, u64(Status::Aborted));
    usleep(20000);
    REQUIRE(rig.is_running());
    CALL(halyard_device_abort(rig.communicator));
    rig.finish();
    expect_fault(rig, HALYARD_CANCELLED, "was aborted waiting for signal 7");
    rig.meet();
    rig.run<Greet>(1, 100);
    rig.clean_up();
}

// `argument` picks the mistake, as `bad_arguments` lists them.
KERNEL(Misuse) {
    const u64 n = s.argument;
    Handle handle = s.handle;
    handle.version += n == 0;
    const Context<G> context(handle, n == 1 ? handle.contexts : 0, group);
    const int rank = n == 2 ? s.ranks : n == 3 ? -1 : s.next;
    const Remote to = c.at(s.window, rank, n == 4 ? SIZE - 7 : n == 5 ? ~0ul - 3 : 0);
    const Signal signal = increment(
        n == 7 ? to + 12 : c.signal_at(n == 8 ? s.rank : s.next, n == 9 ? handle.signals : 0));
    Options options;
    options.counter = n == 10 ? handle.counters : 0;
    const Local from = local(s.window, n == 6 ? SIZE - 4 : 8);
    if (n == 6 || group.rank() == 0) *reinterpret_cast<u32 *>(from.pointer) = 1;
    const Status status = n <= 10   ? context.put(to, from, 8, signal, options)
                          : n == 11 ? c.atomic(Atomic::Add, to + 2, 1)
                          : n == 12 ? c.wait_signal(handle.signals, 1)
                          : n == 13 ? c.wait_signal(0, 1, {s.ranks})
                                    : c.barrier(strided(world(handle), s.next, 1, 1));
    EXPECT(status == Status::Invalid);
}

KERNEL(WithoutRoute) {
    const Remote to = c.at(s.window, s.next);
    const Status status = to.route == DIRECT ? Context<G, PROXY>(s.handle, 0, group).put_value(to, 1)
                                             : Context<G, DIRECT>(s.handle, 0, group).put_value(to, 1);
    EXPECT(status == Status::NoRoute);
}

KERNEL(NothingCame) {
    u64 signal;
    OK(c.barrier(world(s.handle)));
    OK(c.read_signal(0, signal));
    EXPECT(signal == 0 && *static_cast<u64 *>(s.window.local) == 0);
    OK(c.quiet());
}

void bad_arguments(Rig &rig) {
    const char *words[] = {
        nullptr, "cannot use context 4", "check the rank", "check the rank", "8 bytes at offset 4089",
        "size of 4096", "8 bytes at offset 4092", "offset 12 of window", "signal 0 at rank",
        "signal 256", "counter 64", "4 bytes at offset 2", "signal 256", "at rank", "is not in the team"};
    rig.allocate(SIZE);
    for (u64 i = 0; i < std::size(words); i++) {
        rig.run<Misuse, Warp>(1, i);
        if (words[i]) expect_fault(rig, HALYARD_INVALID, words[i]);
    }
    rig.run<WithoutRoute>();
    expect_fault(rig, HALYARD_UNREACHABLE,
                 "lacks the route for an operation at " + rank_name(rig.scene.next));
    rig.run<NothingCame>();
    rig.clean_up();
}

#define REFUSED(call, status, words)                                                               \
    ((call) == status && strstr(halyard_device_last_error(), words)                                \
         ? (void)0                                                                                 \
         : FAIL("%s: %s", #call, halyard_device_last_error()))

// A rank's mistake fails the collective call on every rank, and the next one works.
void bad_host_calls(Rig &rig) {
    const halyard_communicator own = rig.communicator;
    const bool first = rig.scene.rank == 0;
    Window window;
    Team team;
    REFUSED(halyard_device_allocate(own, first ? 64 : 128, HALYARD_IN_GPU, &window), HALYARD_INVALID,
            "allocates");
    REFUSED(halyard_device_allocate(own, 0, HALYARD_IN_GPU, &window), HALYARD_INVALID, "from 1 byte");
    REFUSED(halyard_device_register(own, nullptr, 8, &window), HALYARD_INVALID, "cannot register");
    REFUSED(halyard_device_team(own, nullptr, 1, 1, rig.scene.ranks, &team), HALYARD_INVALID, "has no");
    REFUSED(halyard_device_get_handle(own, nullptr), HALYARD_INVALID, "handle");
    if (WITH_DRIVER) REFUSED(halyard_device_register(own, &team, 8, &window), HALYARD_INVALID, "GPU");
    rig.allocate(SIZE);
    rig.run<Greet>(1, 100);
    rig.clean_up();
    REFUSED(halyard_device_free(own, &rig.scene.window), HALYARD_INVALID, "has been freed");
    if (!rig.seat.meeting) return;

    halyard_communicator second;
    halyard_device_options options = rig.options();
    options.signals = first ? 8 : 9;
    REFUSED(halyard_device_open(&options, &second), HALYARD_INVALID, "9 signals");
    const char *settings[] = {first ? "HALYARD_DEVICE_ROUTES=drect" : nullptr, nullptr};
    options = rig.options(), options.settings = settings;
    REFUSED(halyard_device_open(&options, &second), (first ? HALYARD_SETTING : HALYARD_UNREACHABLE),
            "no route \"drect\"");
}

// Rank 0 puts to the last rank until its queue is full.
KERNEL(Pour) {
    const Remote to = c.at(s.window, s.ranks - 1, 64);
    Status status = Status::Ok;
    HALYARD_ROLLED for (u32 i = 0; i < 1 << 22 && status == Status::Ok; i++) status = c.put_value(to, u64(i));
    EXPECT(status == Status::TimedOut);
}

KERNEL(Drain) { OK(c.quiet()); }

// A full queue makes its poster wait, and the wait has a deadline. It needs --fork and the proxy.
void stopped_peer(Rig &rig) {
    rig.allocate(SIZE);
    if (rig.scene.rank == 0) {
        const pid_t last = rig.seat.meeting->processes[rig.scene.ranks - 1];
        CALL(halyard_device_set_timeout(rig.communicator, 5 * BRIEF_NS));
        kill(last, SIGSTOP);
        rig.run<Pour>();
        kill(last, SIGCONT);
        expect_fault(rig, HALYARD_TIMED_OUT, "waiting for room in its queue");
        CALL(halyard_device_set_timeout(rig.communicator, 60'000'000'000));
        rig.run<Drain>();
    }
    rig.meet();
    rig.run<Greet>(1, 100);
    rig.clean_up();
}

KERNEL(Mourn) {
    const int last = s.ranks - 1;
    EXPECT(c.wait_signal(1, 1, {last}) == Status::PeerLost && c.is_lost(last));
    const Remote there = c.at(s.window, last);
    u64 value;
    const Status status = c.get_value(there, value);
    EXPECT(there.route == DIRECT ? status == Status::Ok
                                 : status == Status::PeerLost || status == Status::Failed);
    EXPECT(Context<G>(s.handle, 1, group).barrier(world(s.handle)) != Status::Ok);
}

KERNEL(GoOn) { OK(Context<G>(s.handle, 2, group).barrier(strided(world(s.handle), 0, 1, s.ranks - 1))); }

// It needs --fork.
void killed_peer(Rig &rig) {
    const int last = rig.scene.ranks - 1;
    rig.allocate(SIZE);
    rig.run<Greet>(1, 100);
    rig.seat.meet();
    if (rig.scene.rank == last) usleep(30000), kill(rig.seat.meeting->doomed = getpid(), SIGKILL);
    rig.run<Mourn>();
    expect_fault(rig, HALYARD_PEER_LOST, "waited for signal 1 from " + rank_name(last) + ", now lost");
    rig.run<GoOn>();
    REFUSED(halyard_device_barrier(rig.communicator), HALYARD_PEER_LOST, rank_name(last).c_str());
    rig.close();
}

#ifdef __CUDACC__
// Closing ends the wait, and leaves the CUDA context fit for use.
void closed_under_a_kernel(Rig &rig) {
    rig.start<AwaitInVain, Warp>(3, u64(Status::Aborted));
    usleep(20000);
    rig.close();
    rig.finish();
    Rig again(rig.seat);
    again.allocate(SIZE);
    again.run<Greet>(1, 100);
    again.close();
}
#endif

} // namespace

int main(int count, char **arguments) {
    return run_cases(count, arguments, {
        {"silent_peer", silent_peer},
        {"aborted", aborted},
        {"bad_arguments", bad_arguments},
        {"bad_host_calls", bad_host_calls},
        {"stopped_peer", stopped_peer, true},
        {"killed_peer", killed_peer, true},
#ifdef __CUDACC__
        {"closed_under_a_kernel", closed_under_a_kernel, true},
#endif
    });
}
