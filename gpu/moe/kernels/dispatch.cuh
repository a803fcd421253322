// Dispatch. The first block, the clerk, lists each expert's tokens, meets the other ranks and keeps the
// books, while the other blocks leave each token once in this rank's mailbox. A rank that cannot load
// from the mailbox is sent the tokens that it needs, to the same place in its own.
#pragma once

#include "gather.cuh"

namespace halyard::moe {

// Each expert gets a bit for each token, so a token's place on the roll is the count of bits before its.
// It takes as many tokens at a time as the table has bits for.
HALYARD_INLINE void write_rolls(const Call &call, const Mailbox &mailbox, u32 stamp, Table &bits) {
    const u32 words = least(MAX_EXPERTS / call.experts, (call.max_tokens + 31) / 32);
    HALYARD_ROLLED for (u32 first = 0; first == 0 || first < call.tokens; first += 32 * words) {
        const long *ids = call.ids + first * call.top_k;
        const u32 choices = least(call.tokens - first, 32 * words) * call.top_k;
        const auto listed = [&](u32 expert, u32 end) {
            u32 count = first ? call.own<Roll>(mailbox.roll(expert))->count.value : 0;
            HALYARD_ROLLED for (u32 word = 0; word < end; word++) count += ones(bits[expert * words + word]);
            return count;
        };
        const auto for_each_choice = [&](auto visit) {
            HALYARD_ROLLED for (u32 at = thread(); at < choices; at += threads())
                visit(ids[at], at / call.top_k, at % call.top_k);
        };
        HALYARD_ROLLED for (u32 word = thread(); word < call.experts * words; word += threads()) bits[word] = 0;
        sync_block();
        for_each_choice([&](long id, u32 token, u32) {
            if (call.is_expert(id)) or_shared(&bits[u32(id) * words + token / 32], 1u << token % 32);
            else if (id != -1) report(call, BAD_ID, call.rank(), first + token, id);
        });
        sync_block();
        // Slots of a token that name one expert get one place, and any of them will do there.
        for_each_choice([&](long id, u32 token, u32 slot) {
            if (!call.is_expert(id)) return;
            const u32 before = bits[u32(id) * words + token / 32] & ((1u << token % 32) - 1);
            Choice *roll = call.own<Roll>(mailbox.roll(id))->choices();
            roll[listed(id, token / 32) + ones(before)] = Choice::of(first + token, slot);
        });
        sync_block();
        const bool is_final = first + 32 * words >= call.tokens;
        HALYARD_ROLLED for (u32 expert = thread(); expert < call.experts; expert += threads())
            call.own<Roll>(mailbox.roll(expert))->count = {listed(expert, words), is_final ? stamp : ~stamp};
        sync_block();
    }
}

// A team writes the channels of one scale, the `group`th of their token, to that token's place.
HALYARD_INLINE void write_group(const Call &call, char *token, u32 group, const LaneShare &held, float peak) {
    const u32 first = group * VECTORS_PER_SCALE + lane() % TEAM;
    if (call.format == BF16) {
        MOE_UNROLLED for (u32 i = 0; i < VECTORS_PER_LANE; i++)
            reinterpret_cast<Vector *>(token)[first + i * TEAM] = held[i];
        return;
    }
    const Scaling scaling = Scaling::of(peak, call.format);
    MOE_UNROLLED for (u32 i = 0; i < VECTORS_PER_LANE; i++)
        reinterpret_cast<HalfVector *>(token)[first + i * TEAM] = Channels::of(held[i]).to_fp8(scaling.factor);
    if (lane() % TEAM) return;
    char *scales = token + call.hidden;
    if (call.format == FP8_UE8M0) scales[group] = char(bit_cast<u32>(scaling.scale) >> 23);
    else reinterpret_cast<float *>(scales)[group] = scaling.scale;
}

// This block is `own` of `all`.
HALYARD_INLINE void write_tokens(const Call &call, const Mailbox &mailbox, u32 own, u32 all) {
    constexpr u32 IN_FLIGHT = 4, TEAMS = LANES / TEAM;
    const u32 teams = all * warps_in_block() * TEAMS;
    const u32 groups = call.tokens * (call.hidden / CHANNELS_PER_SCALE);
    const Divisor per_token(call.hidden / CHANNELS_PER_SCALE);
    const Vector *input = reinterpret_cast<const Vector *>(call.input) + lane() % TEAM;
    HALYARD_ROLLED for (u32 first = (warp_in_block() * all + own) * TEAMS; first < groups; first += IN_FLIGHT * teams) {
        LaneShare held[IN_FLIGHT] = {};
        MOE_UNROLLED for (u32 i = 0, group = first + lane() / TEAM; i < IN_FLIGHT; i++, group += teams)
            MOE_UNROLLED for (u32 j = 0; j < VECTORS_PER_LANE; j++)
                if (group < groups) held[i][j] = load_once(input + group * VECTORS_PER_SCALE + j * TEAM);
        MOE_UNROLLED for (u32 i = 0, group = first + lane() / TEAM; i < IN_FLIGHT; i++, group += teams) {
            const float peak = team_peak(held[i]);
            char *token = call.own(mailbox.token(call.rank(), group / per_token));
            if (group < groups) write_group(call, token, group % per_token, held[i], peak);
        }
    }
}

// A token goes to a rank once, however many of its experts are there.
HALYARD_COLD void send_copies(const Call &call, u64 round) {
    const Mailbox mailbox(call, round);
    const u32 each = call.local_experts, bytes = channel_bytes(call) + 4 * scale_words(call);
    HALYARD_ROLLED for (u32 at = thread(); at < call.tokens * call.top_k; at += threads()) {
        if (!call.is_expert(call.ids[at])) continue;
        const u32 rank = u32(call.ids[at]) / each;
        bool repeats = false;
        for (u32 other = at - at % call.top_k; other < at; other++)
            repeats |= u64(call.ids[other]) - rank * each < each;
        const u64 token = mailbox.token(call.rank(), at / call.top_k);
        if (const Link<ALL_ROUTES> link(call, rank); !repeats && link.needs_copies()) link.copy(token, token, bytes);
    }
    for_each_rank<ALL_ROUTES>(call, [&](auto link, u32 rank) {
        if (link.needs_copies())
            link.copy(mailbox.sent_rolls(call.rank()), mailbox.roll(rank * each), each * mailbox.roll_bytes());
    });
}

// What the caller learns of the rows.
HALYARD_INLINE void write_counts(const Call &call, const Table &starts) {
    const u32 ranks = call.ranks();
    HALYARD_ROLLED for (u32 pair = thread(); pair < call.experts; pair += threads()) {
        const u32 start = starts[pair];
        call.ranges()[pair] = u64(start - starts[pair - pair % ranks]) << 32 | (starts[pair + 1] - start);
        if (pair % ranks) continue;
        const int count = call.counts[pair / ranks] = starts[pair + ranks] - start;
        if (call.totals) call.totals[pair / ranks] += count;
    }
}

// A ticket for each row, and the same again in the order in which combine's ranks sum the rows.
HALYARD_INLINE void write_tickets(const Call &call, const Rows &rows) {
    MOE_SHARED Table by_token;
    HALYARD_ROLLED for (u32 token = thread(); token < call.max_tokens; token += threads()) by_token[token] = 0;
    sync_block();
    HALYARD_ROLLED for (u32 at = thread(); at < rows.total(); at += threads())
        add_shared(&by_token[token_of(call, call.tickets()[at] = rows.ticket(at))], 1);
    sync_block();
    accumulate(by_token, call.max_tokens, [&](u32 token) { return by_token[token]; });
    HALYARD_ROLLED for (u32 at = thread(); at < rows.total(); at += threads()) {
        const Ticket ticket = call.tickets()[at];
        call.tickets_by_token()[add_shared(&by_token[token_of(call, ticket)], 1)] = ticket;
    }
    if (thread() == 0) call.ticket_count() = rows.total();
}

// Adds this block's part to the count by which others know that the mailbox is full.
HALYARD_INLINE void count_as_packed(const Call &call) {
    sync_block();
    // The first threads go on to load the counts.
    if (thread() < threads() - 1) return;
    Context<Thread, DIRECT>(call.handle).fence();
    const u64 part = block() == 0 ? PACKED_PER_ROUND - (blocks() - 1) : 1;
    atomic_relaxed(Atomic::Add, &call.state().packed[call.bank], part, Scope::System);
}

// Blocks that gather wait for the others to pack. If the GPU has no room for all of them at once, the
// verdict makes those that are running leave.
HALYARD_INLINE void await_packers(const Call &call, u64 round, bool gathers) {
    constexpr u64 PATIENCE_NS = 20'000'000;
    HALYARD_ROLLED for (const u64 start = now(); !has_packed(call, call.own(0), round); pause())
        if (gathers && now() - start > PATIENCE_NS) give_verdict(call, round, REDO), gathers = false;
}

template <u32 Routes> HALYARD_INLINE void send_tokens(const Call &call, u64 round, bool gathers, Table &table) {
    const Mailbox mailbox(call, round);
    if (blocks() == 1) write_tokens(call, mailbox, 0, 1);
    write_rolls(call, mailbox, call.stamp(round), table);
    count_as_packed(call);
    if (thread() == 0) call.round() = round, await_packers(call, round, gathers);
    sync_block();
    if (Routes != DIRECT && call.state().any_needs_copies) send_copies(call, round), sync_block();
    for_each_rank<Routes>(call, [&](auto link, u32) { link.notify(sent_notice(call), round), link.release(); });
}

template <u32 Routes> HALYARD_INLINE void receive_tokens(const Call &call, u64 round, Table &table) {
    bool lost_one = false;
    for_each_rank<Routes>(call, [&](auto link, u32) {
        const bool was_masked = link.is_masked();
        link.await(sent_notice(call), round);
        lost_one |= link.is_masked() != was_masked;
    });
    Mailbox::find_windows(call);
    sync_block();
    // No sooner: blocks that sat on the SMs meanwhile could keep out the proxy's copies, or another rank.
    admit_successor();
    const Mailbox mailbox(call, round);
    const Rows rows(mailbox, table);
    rows.assign([&](u32 rank, const Roll *roll) -> u32 {
        const Link link(call, rank);
        if (link.is_masked()) return 0;
        const Stamped count = load_relaxed(&roll->count, Scope::System);
        if (count.stamp == call.stamp(round) && count.value <= call.max_tokens) return count.value;
        return link.give_up(OUT_OF_STEP), lost_one = true, 0;
    });
    // Blocks may disagree on a rank that was given up meanwhile.
    const bool redo = any_in_block(lost_one) || blocks() == 1;
    if (thread() == 0 && verdict_on(call, round) == OPEN) give_verdict(call, round, redo ? REDO : STANDS);
    write_tickets(call, rows);
    write_counts(call, table);
}

// Where all ranks map each other, the blocks that pack go on to gather. Otherwise another kernel does.
template <u32 Routes> HALYARD_INLINE void exchange_tokens(const Call &call) {
    MOE_SHARED Table table;
    const bool sends = call.halves & SEND, gathers = Routes == DIRECT && call.halves & RECEIVE;
    // The clerk changes its round meanwhile, but the count cannot reach the next without this block.
    const u64 *packed = &call.state().packed[call.bank];
    const u64 round = sends + (block() == 0 ? call.round() : load_relaxed(packed, Scope::Gpu) / PACKED_PER_ROUND);
    if (block() == 0) {
        if (sends) send_tokens<Routes>(call, round, gathers, table);
        if (call.halves & RECEIVE) receive_tokens<Routes>(call, round, table);
    } else {
        const u32 own = block() - 1, all = blocks() - 1;
        if (gathers) Mailbox::find_windows(call);
        if (sends) write_tokens(call, Mailbox(call, round), own, all), count_as_packed(call);
        else sync_block();
        if (gathers) gather_share(call, round, warp_in_block() * all + own, warps_in_block() * all, table);
    }
    if (gathers) follow_verdict(call, round, table);
}

} // namespace halyard::moe
