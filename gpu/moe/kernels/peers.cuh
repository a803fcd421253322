// All notices, and the masks. Only one block of a kernel waits for a notice, and so keeps the deadlines.
//
// A rank that fails to answer is masked on the spot: otherwise every later call of a graph would wait
// for it too.
#pragma once

#include "call.cuh"

namespace halyard::moe {

// Each rank sets a signal of each kind at every other, to the number of a round.
enum Notice : u32 {
    SENT,                        // For each operation and bank: its rows are ready.
    RELEASED = SENT + 2 * BANKS, // For each bank: it is done with that combine's rows.
    GREETING = RELEASED + BANKS, // It has begun. The lowest bit says that it needs copies.
};

// Another rank, or this one, as one thread sees it. With `Routes = DIRECT`, all ranks map each other.
// Code that runs once costs what it takes to fetch, so that case has kernels of its own.
template <u32 Routes = DIRECT> class Link {
  public:
    HALYARD_INLINE Link(const Call &call, u32 rank) : call_(call), rank_(rank), peer_(call.state().peers[rank]) {}

    HALYARD_INLINE bool is_masked() const { return load_relaxed(&peer_.masked, Scope::Block) != 0; }
    HALYARD_INLINE bool is_mapped() const { return Routes == DIRECT || peer_.mapped; }
    HALYARD_INLINE bool is_direct() const { return Routes == DIRECT || (peer_.mapped && !peer_.needs_copies); }
    HALYARD_INLINE bool needs_copies() const { return Routes != DIRECT && peer_.needs_copies && !is_masked(); }

    // A rank that has masked this one may be using its window for a later round.
    HALYARD_INLINE bool is_listening() const {
        const auto *theirs = reinterpret_cast<const State *>(peer_.mapped);
        return !is_masked() && !(theirs && load_relaxed(&theirs->peers[call_.rank()].masked, Scope::System));
    }

    HALYARD_INLINE void give_up(u32 cause) const {
        if (atomic_relaxed(Atomic::CompareSwap, &peer_.masked, cause + 1, Scope::Gpu, 0) == 0) tell_host(cause);
    }

    // The source is free again once the rank has answered this round.
    HALYARD_INLINE void copy(u64 to, u64 from, u64 bytes) const { settle(put(call_, rank_, to, from, bytes)); }

    HALYARD_INLINE void store(u64 to, u64 value) const {
        char *mapped = peer_.mapped;
        if (is_masked()) return;
        if (is_direct()) store_relaxed(reinterpret_cast<u64 *>(mapped + to), value, Scope::System);
        else act([to, value](auto context, const Call &call, u32 rank) {
            return context.put_value(context.at(call.window, rank, to), value);
        });
    }

    // `given` is the scope at which what the notice stands for is already visible.
    HALYARD_INLINE void notify(u32 notice, u64 round, Scope given = Scope::Thread) const {
        if (rank_ == call_.rank() || is_masked()) return;
        act([notice, round, given](auto context, const Call &call, u32 rank) {
            return context.signal(set(context.signal_at(rank, notice * call.ranks() + call.rank()), round), {given});
        });
    }

    HALYARD_INLINE void await(u32 notice, u64 round) const {
        // The host keeps one fault at a time, and no rank may stay masked without its knowing.
        const u32 masked = load_relaxed(&peer_.masked, Scope::Block);
        if (masked > 1) tell_host(masked - 1);
        if (masked || rank_ == call_.rank()) return;
        const u64 start = call_.waits ? now() : 0;
        act([notice, round](auto context, const Call &call, u32 rank) {
            return context.wait_signal(notice * call.ranks() + rank, round, {int(rank)});
        });
        if (call_.waits) call_.waits[rank_] += now() - start;
    }

    // The kernel that reads a combine's rows has ended before any kernel that calls this starts.
    HALYARD_INLINE void release() const {
        HALYARD_ROLLED for (u32 bank = 0; bank < BANKS; bank++) {
            const u64 received = call_.state().received[bank];
            if (peer_.released[bank] == received || is_masked()) continue;
            peer_.released[bank] = received;
            notify(RELEASED + bank, received, Scope::System);
        }
    }

  private:
    // A rank keeps to one context, in which its signals stay behind its data.
    static HALYARD_INLINE Context<> context(const Call &call, u32 rank) {
        return Context<>(call.handle, rank % call.handle.contexts);
    }

    static HALYARD_COLD Status put(const Call &call, u32 rank, u64 to, u64 from, u64 bytes) {
        const auto any = context(call, rank);
        return any.start_put(any.at(call.window, rank, to), local(call.window, from), bytes);
    }

    template <class Action> static HALYARD_COLD Status on_any_route(const Call &call, u32 rank, Action action) {
        return action(context(call, rank), call, rank);
    }

    // The queued routes are large, so there is one copy of them, out of the direct route's way.
    template <class Action> HALYARD_INLINE void act(Action action) const {
        const Context<Thread, DIRECT> direct(call_.handle);
        settle(is_direct() ? action(direct, call_, rank_) : on_any_route(call_, rank_, action));
    }

    HALYARD_INLINE void tell_host(u32 cause) const {
        if (report(call_, cause, rank_)) store_relaxed(&peer_.masked, 1, Scope::Gpu);
    }

    HALYARD_INLINE void settle(Status status) const {
        if (status != Status::Ok) give_up(u32(status));
    }

    const Call &call_;
    u32 rank_;
    Peer &peer_;
};

// The block's threads share out the ranks.
template <u32 Routes = DIRECT, class Visit> HALYARD_INLINE void for_each_rank(const Call &call, Visit visit) {
    HALYARD_ROLLED for (u32 rank = thread(); rank < call.ranks(); rank += threads())
        visit(Link<Routes>(call, rank), rank);
}

HALYARD_INLINE u32 sent_notice(const Call &call) { return SENT + call.operation * BANKS + call.bank; }

// Starts afresh with no rank masked, and learns which ranks cannot load from this one.
HALYARD_INLINE void begin(const Call &call) {
    State &state = call.state();
    const Context<Thread, DIRECT> context(call.handle);
    const u64 first = call.argument;
    for (u32 bank = thread(); bank < BANKS; bank += threads()) {
        state.rounds[DISPATCH][bank] = first, state.packed[bank] = first * PACKED_PER_ROUND;
        state.rounds[COMBINE][bank] = state.received[bank] = first;
    }
    for_each_rank<ALL_ROUTES>(call, [&](auto link, u32 rank) {
        char *mapped = rank == call.rank() ? call.own(0) : context.at(call.window, rank).pointer();
        state.peers[rank] = {mapped, false, rank != call.rank(), {}};
        link.notify(GREETING, first + !mapped);
    });
    for_each_rank<ALL_ROUTES>(call, [&](auto link, u32 rank) {
        u64 greeting = 0;
        link.await(GREETING, first);
        context.read_signal(GREETING * call.ranks() + rank, greeting);
        if ((state.peers[rank].needs_copies = greeting & 1)) store_relaxed(&state.any_needs_copies, 1, Scope::Gpu);
        if (!link.is_direct()) store_relaxed(&state.any_indirect, 1, Scope::Gpu);
    });
}

HALYARD_INLINE void set_masks(const Call &call, bool masked) {
    for (u32 rank = u32(call.argument) + thread(); rank < call.argument >> 32; rank += threads())
        call.state().peers[rank].masked = masked;
}

HALYARD_INLINE void read_masks(const Call &call) {
    for_each_rank(call, [&](auto link, u32 rank) { call.counts[rank] = link.is_masked(); });
}

} // namespace halyard::moe
