// Combine. `claim` waits until no rank needs the bank's last outputs, `stage` copies the experts' outputs
// there unless they were written there, `exchange` tells each token's rank where its rows are, and
// `reduce` sums them from where they lie. A rank that cannot load from the outputs is sent its rows.
#pragma once

#include "numbers.cuh"
#include "peers.cuh"

namespace halyard::moe {

// Offsets in the window of what other ranks send: for each choice, the number of its row, and a copy.
struct Returns {
    const Call &call;

    HALYARD_INLINE u32 choices() const { return call.max_tokens * MAX_TOP_K; }
    HALYARD_INLINE u64 row(u32 choice) const { return call.returns + choice * call.row_bytes(); }
    HALYARD_INLINE u64 number(u32 choice) const { return row(choices()) + choice * sizeof(Stamped); }
};

HALYARD_INLINE void claim(const Call &call) {
    for_each_rank(call, [](Link link, u32) { link.release(); });
    for_each_rank(call, [&](Link link, u32) { link.await(RELEASED + call.bank, call.round()); });
    sync_block();
    if (thread() == 0) call.state().claimed[call.bank] = call.round();
}

// The tickets have been in the caller's hands, so none is taken on trust.
template <class Visit> HALYARD_INLINE void for_each_ticket(const Call &call, u32 first, u32 step, Visit visit) {
    const u32 count = least(call.ticket_count(), call.rows());
    HALYARD_ROLLED for (u32 at = first; at < count; at += step) {
        const Ticket ticket = call.tickets()[at];
        if (ticket.row < call.rows() && ticket.rank < call.ranks() && ticket.choice.token() < call.max_tokens)
            visit(ticket);
    }
}

// Between two halves the caller may reuse the input. Otherwise this rank's own rows need no copy.
HALYARD_INLINE bool stays_in_input(const Call &call, u32 rank) {
    return rank == call.rank() && call.halves == (SEND | RECEIVE);
}

HALYARD_INLINE void stage(const Call &call) {
    admit_successor();
    for_each_ticket(call, warp(), warps(), [&](Ticket ticket) {
        if (stays_in_input(call, ticket.rank)) return;
        const u64 offset = ticket.row * call.row_bytes();
        copy_row(call.own(call.outputs + offset), call.input + offset, call.hidden / CHANNELS_PER_VECTOR);
    });
}

HALYARD_INLINE void exchange_outputs(const Call &call) {
    const u64 round = call.round() + (call.halves & SEND);
    const Returns returns = {call};
    if (call.halves & SEND) {
        // The caller's own claim may not be part of the graph that is being replayed.
        if (call.state().claimed[call.bank] != round - 1) claim(call);
        for_each_ticket(call, thread(), threads(), [&](Ticket ticket) {
            const Link link(call, ticket.rank);
            const u32 expert = call.rank() * call.local_experts() + ticket.row / call.capacity();
            const u64 row = call.outputs + ticket.row * call.row_bytes();
            const Stamped number = {ticket.row, call.stamp(round) + expert};
            if (link.needs_copies()) link.copy(returns.row(ticket.choice.bits), row, call.row_bytes());
            link.store(returns.number(ticket.choice.bits), bit_cast<u64>(number));
        });
        sync_block();
        for_each_rank(call, [&](Link link, u32) { link.notify(sent_notice(call), round), link.release(); });
        if (thread() == 0) call.round() = round;
    }
    if (call.halves & RECEIVE) {
        for_each_rank(call, [&](Link link, u32) { link.await(sent_notice(call), round); });
        sync_block();
        // No sooner: blocks that sat on the SMs meanwhile could keep out a rank that shares the GPU.
        admit_successor();
        if (thread() == 0) call.state().received[call.bank] = round;
    }
}

// The output of the expert in a token's slot, or null if there is none to add.
HALYARD_INLINE const Vector *find_output(const Call &call, u32 token, u32 slot) {
    const Returns returns = {call};
    const long id = call.ids[token * call.top_k + slot];
    const u32 stamp = call.stamp(call.round());
    const auto number_of = [&](u32 choice) {
        return load_relaxed(call.own<Stamped>(returns.number(choice)), Scope::System);
    };
    u32 choice = Choice::of(token, slot).bits;
    Stamped number = number_of(choice);
    if (!call.is_expert(id)) {
        if (id != -1) report(call, BAD_ID, call.rank(), token, id);
        return nullptr;
    }
    const u32 rank = u32(id) / call.local_experts();
    const Peer peer = call.state().peers[rank];
    if (peer.masked) return nullptr;
    // A token that names an expert twice went to it once, under either slot.
    HALYARD_ROLLED for (u32 other = 0; number.stamp != stamp + u32(id) && other < call.top_k; other++)
        number = number_of(choice = Choice::of(token, other).bits);
    if (number.stamp != stamp + u32(id) || number.value >= call.rows())
        return report(call, NOT_DISPATCHED, rank, token, id), nullptr;
    if (!peer.mapped) return call.own<Vector>(returns.row(choice));
    const char *rows = stays_in_input(call, rank) ? call.input : peer.mapped + call.outputs;
    return reinterpret_cast<const Vector *>(rows + number.value * call.row_bytes());
}

// Each token has an equal share of the blocks. Sums are in float, in the order of the slots.
HALYARD_INLINE void reduce(const Call &call) {
    constexpr u32 IN_FLIGHT = 8;
    MOE_SHARED const Vector *rows[MAX_TOP_K];
    MOE_SHARED float weights[MAX_TOP_K];
    const u32 parts = (blocks() + call.tokens - 1) / call.tokens, vectors = call.hidden / CHANNELS_PER_VECTOR;
    HALYARD_ROLLED for (u32 job = block(); job < call.tokens * parts; job += blocks()) {
        const u32 token = job / parts;
        HALYARD_ROLLED for (u32 slot = thread(); slot < MAX_TOP_K; slot += threads()) {
            const float weight = slot < call.top_k ? call.weights[token * call.top_k + slot] : 0;
            rows[slot] = slot < call.top_k ? find_output(call, token, slot) : nullptr;
            weights[slot] = rows[slot] ? weight : 0;
        }
        sync_block();
        Vector *output = reinterpret_cast<Vector *>(call.output + token * call.row_bytes());
        HALYARD_ROLLED for (u32 at = job % parts * threads() + thread(); at < vectors; at += parts * threads()) {
            Channels sum = {};
            HALYARD_ROLLED for (u32 first = 0; first < call.top_k; first += IN_FLIGHT) {
                Vector held[IN_FLIGHT] = {};
                MOE_UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++)
                    if (const Vector *row = rows[first + i]) held[i] = load_fresh(row + at);
                MOE_UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++) sum.add(Channels::of(held[i]), weights[first + i]);
            }
            output[at] = sum.to_bf16();
        }
        sync_block();
    }
}

} // namespace halyard::moe
