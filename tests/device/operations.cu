// Every operation, by every kind of group, on windows in GPU and in host memory, with data checked.
#include "harness.cuh"

namespace {

constexpr u32 GROUPS = 5;

// The seed 0 stands for zeroes.
HALYARD_INLINE char byte_at(u64 seed, u32 index) {
    return seed ? (seed + index) * 0x9e3779b97f4a7c15 >> 56 : 0;
}

template <class G> HALYARD_INLINE void fill(G group, const Local &at, u32 bytes, u64 seed) {
    HALYARD_ROLLED for (u32 i = group.rank(); i < bytes; i += group.size()) at.pointer[i] = byte_at(seed, i);
}

// Whether the bytes are those of `seed`, with nothing written just before or after them.
template <class G> HALYARD_INLINE bool holds(G group, const Local &at, u32 bytes, u64 seed) {
    bool same = at.pointer[-1] == 0 && at.pointer[bytes] == 0;
    HALYARD_ROLLED for (u32 i = group.rank(); i < bytes; i += group.size())
        same &= at.pointer[i] == byte_at(seed, i);
    return same;
}

// Longer than what one message of the proxy holds.
constexpr u32 LONGEST = 140001, AREA = LONGEST + 63;

// Puts to the next rank and gets the bytes back, blocking, with a flush or quiet, and with a counter.
// `other` holds the local buffers.
KERNEL(Transfers) {
    const u32 sizes[] = {0, 1, 8, 32, 33, 1000, 4096, LONGEST};
    const u32 arrived = 3 * id, fetched = arrived + 1, cleared = arrived + 2;
    const u32 rounds = 3 * (ON_GPU && group.size() == 1 ? 7 : 8);
    u64 counted = 0;
    HALYARD_ROLLED for (u32 round = 1; round <= rounds; round++) {
        const u32 bytes = sizes[(round - 1) / 3], way = (round + id) % 3;
        const u32 skews[] = {0, 0, 8, 24, 4, 8, 3, 3, 1, 2};
        const u32 near = 16 + skews[2 * id], far = 16 + skews[2 * id + 1];
        const Local inbox = local(s.window, 2 * id * AREA + far);
        const Local buffer = local(s.other, (2 * id + 1) * AREA + near);
        const Remote there = c.at(s.window, s.next, inbox.offset);
        Options options;
        options.counter = way == 2 ? int(id) : NO_COUNTER;

        fill(group, buffer, bytes, mix(s.rank, id, round));
        const Signal signal = increment(c.signal_at(s.next, arrived));
        OK(way == 0 ? c.put(there, buffer, bytes, signal)
                    : c.start_put(there, buffer, bytes, signal, options));
        if (way) OK(way == 1 ? c.flush() : c.wait_counter(id, ++counted));
        fill(group, buffer, bytes, 0);
        OK(c.wait_next(arrived, 1, {s.previous}));
        EXPECT(holds(group, inbox, bytes, mix(s.previous, id, round)));

        OK(c.fence());
        OK(way == 0 ? c.get(buffer, there, bytes) : c.start_get(buffer, there, bytes, options));
        if (way) OK(way == 1 ? c.quiet() : c.wait_counter(id, ++counted));
        EXPECT(holds(group, buffer, bytes, mix(s.rank, id, round)));

        HALYARD_ROLLED for (u32 step = fetched; step <= cleared; step++) {
            if (step == cleared) fill(group, inbox, bytes, 0), fill(group, buffer, bytes, 0);
            OK(c.signal(increment(c.signal_at(step == fetched ? s.next : s.previous, step)),
                        {Scope::Thread, Scope::System}));
            OK(c.wait_signal(step, round));
        }
    }
    u64 count;
    OK(c.read_counter(id, count));
    EXPECT(count == counted);
    OK(c.quiet());
}

// Stores of each width fill a line between them. A fence keeps a flag behind them.
KERNEL(Values) {
    struct Line { double wide; u32 word; unsigned short half; unsigned char byte, spare; u64 flag, signal; };
    const Remote there = c.at(s.window, s.next, id * sizeof(Line));
    const Local here = local(s.window, there.offset);
    const Line *line = reinterpret_cast<Line *>(here.pointer);
    HALYARD_ROLLED for (u32 round = 1; round <= 10; round++) {
        const u64 mine = mix(s.rank, id, round), theirs = mix(s.previous, id, round);
        Options more;
        more.more = true;
        OK(c.put_value(there, double(mine), {}, more));
        OK(c.put_value(there + 8, u32(mine), {}, more));
        OK(c.put_value(there + 12, (unsigned short)mine));
        OK(c.put_value(there + 14, (unsigned char)mine));
        OK(c.fence());
        OK(c.put_value(there + 16, u64(round)));
        OK(c.wait_until([&] { return load_acquire(&line->flag, Scope::System) == round; }));
        EXPECT(line->wide == double(theirs) && line->word == u32(theirs));
        EXPECT(line->half == (theirs & 0xffff) && line->byte == (theirs & 0xff) && line->spare == 0);

        double wide;
        unsigned short half;
        OK(c.get_value(there, wide));
        OK(c.get_value(there + 12, half));
        EXPECT(wide == double(mine) && half == (mine & 0xffff));

        const Remote back = c.at(s.window, s.previous, there.offset + 24);
        OK(c.signal(round % 2 ? set(back, 5 * round) : add(back, 5)));
        OK(c.wait_signal(here + 24, 5 * round, {s.next}));
    }
    u64 value;
    OK(c.read_signal(here + 24, value));
    EXPECT(value == 50);
    OK(c.reset_signal(here + 24));
    OK(c.read_signal(here + 24, value));
    EXPECT(value == 0);
    OK(c.quiet());
}

// A word that lies just after its signal is there when that is seen, with no fence on a direct route.
KERNEL(Pairs) {
    const Remote there = c.at(s.window, s.next, id * 64);
    const Local here = local(s.window, there.offset), source = here + 32;
    Options options;
    options.given = Scope::System;
    HALYARD_ROLLED for (u64 round = 1; round <= (ON_GPU ? 200 : 20); round++) {
        const u64 mine = mix(s.rank, id, round);
        if (group.rank() == 0) *reinterpret_cast<u64 *>(source.pointer) = mine, fence(Scope::System);
        OK(round % 2 ? c.put_value(there + 8, mine, set(there, round), options)
                     : c.put(there + 8, source, 8, set(there, round), options));
        OK(c.wait_signal(here, round, {s.previous}));
        EXPECT(reinterpret_cast<u64 *>(here.pointer)[1] == mix(s.previous, id, round));
        OK(c.signal(increment(c.signal_at(s.previous, id))));
        OK(c.wait_next(id));
    }
    OK(c.quiet());
}

// Each operation in each form, on a word of the group's own, against a model.
template <class T, class G> HALYARD_INLINE void follow_model(const Scene &s, const Context<G> &c, u32 id) {
    const u64 offset = id * 64 + (sizeof(T) == 4 ? 12 : 0);
    const Remote word = c.at(s.window, s.next, offset);
    const Local result = local(s.window, offset + 32);
    T model = 0;
    HALYARD_ROLLED for (u32 step = 0; step < 36; step++) {
        const Atomic operation = Atomic(step % 6);
        const T value = mix(s.rank, id, step), expected = step < 18 ? model : model + 1;
        T earlier = model;
        const u32 form = step / 6 % 3;
        if (form == 0) OK(c.fetch_atomic(earlier, operation, word, value, expected));
        if (form == 1) OK(c.start_fetch_atomic(result, operation, word, value, expected));
        if (form == 2) OK(c.atomic(operation, word, value, expected));
        if (form) OK(c.quiet());
        if (form == 1) earlier = *reinterpret_cast<T *>(result.pointer);
        EXPECT(earlier == model);
        const T outcomes[] = {T(model + value), T(model & value), T(model | value), T(model ^ value),
                              value, model == expected ? value : model};
        model = outcomes[step % 6];
    }
}

KERNEL(Atomics) {
    follow_model<u32>(s, c, id);
    follow_model<u64>(s, c, id);
    const u32 *words = reinterpret_cast<u32 *>(local(s.window, id * 64).pointer);
    EXPECT(words[2] == 0 && words[4] == 0 && words[10] == 0 && words[12] == 0);
}

// All groups of all ranks draw tickets at rank 0, and hand them in there. Each must come once.
constexpr u32 DRAWS = 20;
KERNEL(Tickets) {
    const Remote counter = c.at(s.window, 0);
    HALYARD_ROLLED for (u32 draw = 0; draw < DRAWS; draw++) {
        u32 ticket;
        OK(c.fetch_atomic(ticket, Atomic::Add, counter, 1));
        OK(c.atomic(Atomic::Add, counter + 4 * (1 + ticket), 1));
    }
    OK(c.quiet());
    OK(c.signal(increment(c.signal_at(0, 0))));
    OK(c.quiet());
    if (s.rank != 0 || id != 0) return;
    OK(c.wait_signal(0, s.ranks * s.groups));
    const u32 *words = static_cast<u32 *>(s.window.local), total = s.ranks * s.groups * DRAWS;
    HALYARD_ROLLED for (u32 i = 0; i <= total + 1; i++) EXPECT(words[i] == (i ? i <= total : total));
}

// Signals from all ranks add up, whatever their routes, also across a set, the wrap and a reset.
KERNEL(Signals) {
    const u64 share = s.ranks * (s.ranks + 1) / 2, starts[] = {0, ~0ul - 1, 1ul << 40, 0};
    const u32 index = s.handle.signals - 1;
    HALYARD_ROLLED for (u32 round = 0; round < 8; round++) {
        const u64 start = starts[round / 2];
        u64 value;
        if (round == 2 || round == 4) OK(c.signal(set(c.signal_at(s.next, index), start)));
        if (round == 6) OK(c.reset_signal(index));
        if (round % 2) {
            HALYARD_ROLLED for (int rank = 0; rank < s.ranks; rank++)
                OK(c.signal(add(c.signal_at(rank, index), s.rank + 1)));
            OK(c.wait_signal(index, start + share));
        }
        HALYARD_ROLLED for (u32 step = 0; step < 2; step++) {
            OK(c.barrier(world(s.handle)));
            if (step == 0) OK(c.read_signal(index, value));
        }
        EXPECT(value == start + round % 2 * share);
    }
}

// What members put before a barrier is there after it, in teams that overlap.
KERNEL(Barriers) {
    const Team all = world(s.handle), odd = strided(all, 1, 2, s.ranks / 2);
    const Team teams[] = {all, odd, s.handle.node, s.handle.rail, strided(all, 0, 1, (s.ranks + 1) / 2)};
    EXPECT(odd.index == (s.rank % 2 ? s.rank / 2 : -1) && teams[2].size == s.ranks && teams[3].size == 1);
    HALYARD_ROLLED for (u32 round = 0; round < 20; round++) {
        const Team team = teams[round % 5];
        if (team.index < 0) continue;
        const u64 row = (round * s.groups + id) * s.ranks;
        HALYARD_ROLLED for (int i = 0; i < team.size; i++)
            OK(c.put_value(c.at(s.window, member(team, i), 8 * (row + s.rank)), mix(s.rank, id, round)));
        OK(c.barrier(team));
        HALYARD_ROLLED for (int i = 0; i < team.size; i++)
            EXPECT(static_cast<u64 *>(s.window.local)[row + member(team, i)] ==
                   mix(member(team, i), id, round));
    }
    OK(c.quiet_all());
}

// Far more puts than a queue holds, from threads that share contexts or have one each.
constexpr u32 FLOOD = ON_GPU ? 320 << 10 : 48 << 10;
KERNEL(Flood) {
    Options options;
    options.exclusive = s.groups <= s.handle.contexts, options.more = true;
    const Remote there = c.at(s.window, s.next);
    HALYARD_ROLLED for (u32 i = id; i < s.argument; i += s.groups)
        OK(c.put_value(there + 8 * i, mix(s.rank, 0, i), {}, options));
    OK(c.signal(increment(c.signal_at(s.next, id % 64))));
    OK(c.wait_signal(id % 64, (s.groups + 63) / 64, {s.previous}));
    HALYARD_ROLLED for (u32 i = id; i < s.argument; i += s.groups)
        EXPECT(static_cast<u64 *>(s.window.local)[i] == mix(s.previous, 0, i));
    OK(c.quiet());
}

template <class Body, class G> void in_each_memory(Rig &rig, u32 groups, u64 bytes, u64 argument = 0) {
    for (halyard_placement placement : {HALYARD_IN_GPU, HALYARD_IN_HOST}) {
        // With no GPU the two are the same.
        if (!WITH_DRIVER && placement == HALYARD_IN_HOST) continue;
        rig.allocate(bytes, placement);
        rig.scene.other = rig.scene.window;
        rig.run<Body, G>(groups, argument);
        rig.clean_up();
    }
}

template <class Body, u32 Groups, u64 Bytes> void by_each_group(Rig &rig) {
    in_each_memory<Body, Thread>(rig, Groups, Bytes);
    in_each_memory<Body, Warp>(rig, Groups, Bytes);
    if (ON_GPU) in_each_memory<Body, Block>(rig, Groups, Bytes);
}

constexpr u64 AREAS = 2 * GROUPS * AREA;

void registered(Rig &rig) {
    void *memory;
#ifdef __CUDACC__
    CUDA(cudaMalloc(&memory, AREAS));
    CUDA(cudaMemsetAsync(memory, 0, AREAS, rig.stream));
#else
    memory = calloc(AREAS, 1);
    if (WITH_DRIVER) {
        Window lender;
        CALL(halyard_device_allocate(rig.communicator, AREAS, HALYARD_IN_GPU, &lender));
        free(memory), memory = lender.local;
    }
#endif
    CALL(halyard_device_register(rig.communicator, memory, AREAS, &rig.scene.other));
    rig.allocate(AREAS);
    rig.run<Transfers, Warp>(GROUPS);
    CALL(halyard_device_free(rig.communicator, &rig.scene.other));
    rig.clean_up();
}

void tickets(Rig &rig) {
    // On a GPU, more threads fetch at once than a context has words for results.
    const u32 groups = ON_GPU ? 512 : 6;
    in_each_memory<Tickets, Thread>(rig, groups, 4 * (rig.scene.ranks * groups * DRAWS + 2));
}

void flood(Rig &rig) {
    in_each_memory<Flood, Thread>(rig, ON_GPU ? 1024 : 8, 8 * FLOOD, FLOOD);
    in_each_memory<Flood, Thread>(rig, 2, 8 * FLOOD, 40000);
}

} // namespace

int main(int count, char **arguments) {
    return run_cases(count, arguments, {
        {"transfers", by_each_group<Transfers, GROUPS, AREAS>},
        {"registered", registered},
        {"values", by_each_group<Values, GROUPS, 4096>},
        {"pairs", by_each_group<Pairs, GROUPS, 4096>},
        {"atomics", by_each_group<Atomics, GROUPS, 4096>},
        {"tickets", tickets},
        {"signals", by_each_group<Signals, 1, 8>},
        {"barriers", by_each_group<Barriers, 3, 8 * 20 * 3 * Meeting::MOST>},
        {"flood", flood},
    });
}
