// The steps that operations are made of. Each is straight code with few arguments, so that it can be
// a real call at a bearable cost in registers.
#pragma once

#include "fleet.cuh"
#include "order.cuh"

namespace halyard::device::detail::mlx5 {

// A signal, to the rank of the operation that it goes with.
struct Note {
    u64 offset, value;
    u32 window;
    Signal::Kind kind;
};

// Where a step posts, and whether more follows.
struct Way {
    Lane lane;
    int rank;
    bool more;
};

// What was posted is complete when its queue's `completed` reaches the mark.
struct Sent {
    Trouble trouble;
    u64 mark;
};

HALYARD_INLINE Request request_for(const Fleet &fleet, int rank, const Note &note) {
    if (note.kind == Signal::None) return {};
    const bool adds = note.kind == Signal::Add, is_indexed = note.window == 0;
    Place word = fleet.remote(rank, 0, {note.offset, note.window});
    if (is_indexed && !adds) return set_cell(word, note.value);
    if (is_indexed) word.address += sizeof(halyard_device_cell::direct);
    return atomic(adds ? Atomic::Add : Atomic::Set, word, 8, note.value, 0, fleet.scratch());
}

template <bool MayJoin = false>
HALYARD_INLINE Sent send(const Fleet &fleet, const Way &way, const Request &request, const Request &signal = {}) {
    // With several NICs, what follows may take another queue.
    const bool more = way.more && fleet.shape().nics == 1;
    Sent sent = {};
    sent.trouble = post<MayJoin>(fleet.queue(way.lane.index, way.rank), fleet.watch.state, fleet.shape(),
                                 fleet.port(way.rank, way.lane.nic), way.rank, request, signal, more, sent.mark);
    return sent;
}

// With `Signals` false, a step is made without the code for its note.
template <bool Signals> struct Store {
    static HALYARD_INLINE Sent run(Fleet fleet, Way way, Spot to, u64 bits, u32 bytes, Note note) {
        const Request request = store(fleet.remote(way.rank, way.lane.nic, to), bits, bytes);
        return send<!Signals>(fleet, way, request, Signals ? request_for(fleet, way.rank, note) : Request());
    }
};

// Within one chunk at both ends. With no bytes it is a NOP.
template <bool Signals> struct Copy {
    static HALYARD_INLINE Sent run(Fleet fleet, Way way, u32 opcode, Spot remote, Spot local, u32 bytes, Note note) {
        Request request = nop();
        if (bytes) {
            const Place own = fleet.local(way.lane.nic, local);
            // The NIC does not reach host memory through the GPU's cache.
            if (own.in_host) fence(Scope::System);
            request = transfer(opcode, fleet.remote(way.rank, way.lane.nic, remote), own, bytes);
        }
        return send(fleet, way, request, Signals ? request_for(fleet, way.rank, note) : Request());
    }
};

struct Update {
    static constexpr u32 NO_RESULT = WINDOWS;

    static HALYARD_INLINE Sent run(Fleet fleet, Way way, Atomic operation, Spot word, u32 bytes, u64 value, u64 expected,
                                   Spot result) {
        const Place own = result.window == NO_RESULT ? fleet.scratch() : fleet.local(0, result);
        if (own.in_host) fence(Scope::System);
        return send(fleet, way, atomic(operation, fleet.remote(way.rank, 0, word), bytes, value, expected, own));
    }
};

struct Notify {
    static HALYARD_INLINE Sent run(Fleet fleet, Way way, Note note) { return send(fleet, way, request_for(fleet, way.rank, note)); }
};

// Makes a step of a function.
template <auto Function> struct Plain {
    template <class... Arguments> static HALYARD_INLINE Trouble run(Arguments... arguments) { return Function(arguments...); }
};

template <class Step, class... Arguments> HALYARD_COLD auto call(Arguments... arguments) { return Step::run(arguments...); }

} // namespace halyard::device::detail::mlx5
