// Combine. `claim` waits until no rank needs the bank's last outputs, `stage` copies the experts' outputs
// there unless they were written there, `exchange_outputs` tells each token's rank where its rows are,
// and `reduce` sums them from where they lie. A rank that cannot load from the outputs is sent its rows.
// See relay.cuh for a kernel that can take the place of the last three.
#pragma once

#include "numbers.cuh"
#include "peers.cuh"

namespace halyard::moe {

// In place of a row's number: the row is among the returns.
constexpr u32 DELIVERED = ~0u;

// Offsets in the window of what mapped ranks send: for each choice, the number of its row, and a copy.
struct Returns {
    const Call &call;

    HALYARD_INLINE u32 choices() const { return call.max_tokens * MAX_TOP_K; }
    HALYARD_INLINE u64 row(u32 choice) const { return call.returns + choice * call.row_bytes(); }
    HALYARD_INLINE u64 number(u32 choice) const { return row(choices()) + choice * sizeof(Stamped); }
    HALYARD_INLINE bool holds(const void *at) const { return u64(at) - u64(call.own(row(0))) < number(0) - row(0); }
};

// The same for the other ranks, with a place for each expert and token. They cannot see that they are
// masked, so a late one must write only where no other rank does.
struct Parcels {
    const Call &call;

    HALYARD_INLINE u32 place(u32 expert, u32 token) const { return expert * call.max_tokens + token; }
    HALYARD_INLINE u64 row(u32 place) const { return start() + place * call.row_bytes(); }
    HALYARD_INLINE u64 number(u32 place) const { return row(call.rows()) + place * sizeof(Stamped); }
    HALYARD_INLINE u64 start() const { return Returns{call}.number(Returns{call}.choices()); }
};

template <u32 Routes> HALYARD_INLINE void claim(const Call &call) {
    for_each_rank<Routes>(call, [](auto link, u32) { link.release(); });
    for_each_rank<Routes>(call, [&](auto link, u32) { link.await(RELEASED + call.bank, call.round()); });
    sync_block();
    State &state = call.state();
    if (thread() == 0) state.claimed[call.bank] = call.round(), state.taken = state.relayed = 0;
}

// The tickets have been in the caller's hands, so neither they nor their count are taken on trust.
HALYARD_INLINE u32 ticket_count(const Call &call) { return least(call.ticket_count(), call.rows()); }

HALYARD_INLINE bool is_sound(const Call &call, Ticket ticket) {
    return ticket.row < call.rows() && ticket.rank < call.ranks() && ticket.choice.token() < call.max_tokens;
}

template <class Visit> HALYARD_INLINE void for_each_ticket(const Call &call, u32 first, u32 step, Visit visit) {
    HALYARD_ROLLED for (u32 at = first, count = ticket_count(call); at < count; at += step)
        if (const Ticket ticket = call.tickets()[at]; is_sound(call, ticket)) visit(ticket);
}

HALYARD_INLINE u32 expert_of(const Call &call, Ticket ticket) {
    return call.rank() * call.local_experts + ticket.row / call.capacity();
}

// Tells a token's rank where a row is. The stamp stands for the expert too.
template <u32 Routes> HALYARD_INLINE void announce(const Call &call, Ticket ticket, u64 round, u32 number) {
    const Stamped stamped = {number, call.stamp(round) + expert_of(call, ticket)};
    Link<Routes>(call, ticket.rank).store(Returns{call}.number(ticket.choice.bits), bit_cast<u64>(stamped));
}

template <u32 Routes> HALYARD_INLINE void send_parcel(const Call &call, Ticket ticket, u64 round) {
    const Link<Routes> link(call, ticket.rank);
    const Parcels parcels = {call};
    const u32 expert = expert_of(call, ticket), place = parcels.place(expert, ticket.choice.token());
    link.copy(parcels.row(place), call.outputs + ticket.row * call.row_bytes(), call.row_bytes());
    link.store(parcels.number(place), bit_cast<u64>(Stamped{DELIVERED, call.stamp(round) + expert}));
}

// The row that an unmapped rank has sent with this stamp, or null.
HALYARD_INLINE const Vector *find_parcel(const Call &call, u32 expert, u32 token, u32 stamp) {
    const Parcels parcels = {call};
    const u32 place = parcels.place(expert, token);
    if (load_relaxed(call.own<Stamped>(parcels.number(place)), Scope::System).stamp == stamp)
        return call.own<Vector>(parcels.row(place));
    return report(call, NOT_DISPATCHED, expert / call.local_experts, token, expert), nullptr;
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

template <u32 Routes> HALYARD_INLINE void exchange_outputs(const Call &call) {
    const u64 round = call.round() + (call.halves & SEND);
    if (call.halves & SEND) {
        // The caller's own claim may not be part of the graph that is being replayed.
        if (call.state().claimed[call.bank] != round - 1) claim<Routes>(call);
        for_each_ticket(call, thread(), threads(), [&](Ticket ticket) {
            const Link<Routes> link(call, ticket.rank);
            if (!link.is_listening()) return;
            if (link.needs_copies()) send_parcel<Routes>(call, ticket, round);
            else announce<Routes>(call, ticket, round, ticket.row);
        });
        sync_block();
        for_each_rank<Routes>(call, [&](auto link, u32) { link.notify(sent_notice(call), round), link.release(); });
        if (thread() == 0) call.round() = round;
    }
    if (call.halves & RECEIVE) {
        for_each_rank<Routes>(call, [&](auto link, u32) { link.await(sent_notice(call), round); });
        sync_block();
        // No sooner: blocks that sat on the SMs meanwhile could keep out a rank that shares the GPU.
        admit_successor();
        if (thread() == 0) call.state().received[call.bank] = round;
    }
}

// The output of the expert in a token's slot, or null if there is none to add. If rows are still
// `Arriving`, it waits for that one, or else until every rank has answered or been given up.
template <bool Arriving> HALYARD_INLINE const Vector *find_output(const Call &call, u64 round, u32 token, u32 slot) {
    const Returns returns = {call};
    const auto number_of = [&](u32 choice) {
        const Stamped *number = call.own<Stamped>(returns.number(choice));
        return Arriving ? load_acquire(number, Scope::System) : load_relaxed(number, Scope::System);
    };
    const long id = call.ids[token * call.top_k + slot];
    u32 choice = Choice::of(token, slot).bits;
    Stamped number = number_of(choice);
    if (!call.is_expert(id)) {
        if (id != -1) report(call, BAD_ID, call.rank(), token, id);
        return nullptr;
    }
    const u32 rank = u32(id) / call.local_experts, stamp = call.stamp(round) + u32(id);
    const Link link(call, rank);
    const char *mapped = call.state().peers[rank].mapped;
    HALYARD_ROLLED while (Arriving && number.stamp != stamp && !link.is_masked() &&
                          load_acquire(&call.state().received[call.bank], Scope::Gpu) != round)
        pause(), number = number_of(choice);
    if (link.is_masked()) return nullptr;
    if (!Arriving && !mapped) return find_parcel(call, u32(id), token, stamp);
    // A token that names an expert twice went to it once, under either slot.
    HALYARD_ROLLED for (u32 other = 0; number.stamp != stamp && other < call.top_k; other++)
        number = number_of(choice = Choice::of(token, other).bits);
    if (number.stamp == stamp && number.value == DELIVERED) return call.own<Vector>(returns.row(choice));
    if (number.stamp != stamp || number.value >= call.rows())
        return report(call, NOT_DISPATCHED, rank, token, id), nullptr;
    const char *rows = stays_in_input(call, rank) ? call.input : mapped + call.outputs;
    return reinterpret_cast<const Vector *>(rows + number.value * call.row_bytes());
}

// What a warp adds up for one token. A row that is null adds nothing.
struct Terms {
    const Vector *rows[MAX_TOP_K];
    float weights[MAX_TOP_K];

    // In float, in the order of the slots.
    HALYARD_INLINE Vector sum(u32 top_k, u32 at) const {
        constexpr u32 IN_FLIGHT = 8;
        Channels sum = {};
        HALYARD_ROLLED for (u32 first = 0; first < top_k; first += IN_FLIGHT) {
            Vector held[IN_FLIGHT] = {};
            MOE_UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++)
                if (const Vector *row = rows[first + i]) held[i] = load_once(row + at);
            MOE_UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++) sum.add(Channels::of(held[i]), weights[first + i]);
        }
        return sum.to_bf16();
    }

    // A warp drops from the cache its vectors from `first` on, of the rows that were delivered.
    HALYARD_INLINE void discard(const Call &call, u32 first) const {
        constexpr u32 LINE = 128 / sizeof(Vector), LINES = (LANES + LINE - 1) / LINE;
        sync_warp();
        HALYARD_ROLLED for (u32 line = lane(); line < call.top_k * LINES; line += LANES) {
            const u32 at = first + line % LINES * LINE;
            const Vector *row = rows[line / LINES];
            if (Returns{call}.holds(row) && at < call.hidden / CHANNELS_PER_VECTOR) discard_line(row + at);
        }
    }
};

// This warp is `own` of `all`, which take the tokens in order, each in `parts` jobs.
template <bool Arriving> HALYARD_INLINE void sum_tokens(const Call &call, u64 round, u32 own, u32 all, u32 parts) {
    MOE_SHARED Terms of_warps[MAX_WARPS];
    Terms &terms = of_warps[warp_in_block()];
    const u32 vectors = call.hidden / CHANNELS_PER_VECTOR;
    HALYARD_ROLLED for (u32 job = own; job < call.tokens * parts; job += all) {
        const u32 token = job / parts;
        HALYARD_ROLLED for (u32 slot = lane(); slot < MAX_TOP_K; slot += LANES) {
            const float weight = slot < call.top_k ? call.weights[token * call.top_k + slot] : 0;
            terms.rows[slot] = slot < call.top_k ? find_output<Arriving>(call, round, token, slot) : nullptr;
            terms.weights[slot] = terms.rows[slot] ? weight : 0;
        }
        sync_warp();
        Vector *output = reinterpret_cast<Vector *>(call.output + token * call.row_bytes());
        HALYARD_ROLLED for (u32 first = job % parts * LANES; first < vectors; first += parts * LANES) {
            if (const u32 at = first + lane(); at < vectors) store_streaming(output + at, terms.sum(call.top_k, at));
            if (Arriving) terms.discard(call, first);
        }
        sync_warp();
    }
}

// A job for each warp, where the tokens are that wide.
HALYARD_INLINE void reduce(const Call &call) {
    admit_successor();
    const u32 most = divide_up(call.hidden / CHANNELS_PER_VECTOR, LANES);
    sum_tokens<false>(call, call.round(), warp(), warps(), least(divide_up(warps(), call.tokens), most));
}

} // namespace halyard::moe
