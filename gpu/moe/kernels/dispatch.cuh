// Dispatch, in two kernels. In `exchange_tokens`, the first block lists each expert's tokens, meets the
// other ranks and assigns rows, while the other blocks leave each token once in this rank's mailbox.
// `gather` then copies tokens from the ranks' mailboxes straight to their rows. A rank that cannot load
// from the mailbox is sent the tokens that it needs, to the same place in its own.
//
// A bank's two mailboxes take turns, and need no release: a rank packs round n + 2 after it has received
// round n + 1, which every other rank sent after it had gathered round n.
#pragma once

#include "numbers.cuh"
#include "peers.cuh"

namespace halyard::moe {

// Offsets in the window of: each rank's tokens, a roll for each expert, and the rolls that others sent.
struct Mailbox {
    const Call &call;
    u64 start;

    HALYARD_INLINE Mailbox(const Call &of, u64 round) : call(of), start(of.mailbox + round % 2 * of.mailbox_bytes) {}

    HALYARD_INLINE u32 roll_bytes() const { return sizeof(Roll) + (call.max_tokens + 3) / 4 * 4 * sizeof(Choice); }
    HALYARD_INLINE u64 token(u32 rank, u32 token) const {
        return start + (rank * call.max_tokens + token) * call.row_bytes();
    }
    HALYARD_INLINE u64 roll(u32 expert) const { return token(call.ranks(), 0) + expert * roll_bytes(); }
    HALYARD_INLINE u64 sent_rolls(u32 rank) const { return roll(call.experts + rank * call.local_experts()); }

    // What `rank` has for one of this rank's experts.
    HALYARD_INLINE const Roll *roll_from(u32 rank, u32 expert) const {
        const char *mapped = call.state().peers[rank].mapped;
        const char *first = mapped ? mapped + roll(call.rank() * call.local_experts()) : call.own(sent_rolls(rank));
        return reinterpret_cast<const Roll *>(first + expert * roll_bytes());
    }

    HALYARD_INLINE const char *token_from(u32 rank, u32 index) const {
        const char *mapped = call.state().peers[rank].mapped;
        return (mapped ? mapped : call.own(0)) + token(rank, index);
    }
};

// A token in a mailbox is its channels, and then its scales in 4-byte words.
HALYARD_INLINE u32 channel_bytes(const Call &call) { return call.format == BF16 ? call.row_bytes() : call.hidden; }

HALYARD_INLINE u32 scale_words(const Call &call) {
    return call.format == BF16 ? 0 : call.hidden / CHANNELS_PER_SCALE / (call.format == FP8_UE8M0 ? 4 : 1);
}

// A block's shared memory, which holds one table and then another.
using Table = u32[MAX_EXPERTS + 1];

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
            for_each_loaded(choices, [&](u32 at) { return ids[at]; }, [&](u32 at, long id) {
                visit(id, at / call.top_k, at % call.top_k);
            });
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
        HALYARD_ROLLED for (u32 expert = thread(); expert < call.experts; expert += threads())
            call.own<Roll>(mailbox.roll(expert))->count = {listed(expert, words), stamp};
        sync_block();
    }
}

constexpr u32 PIECE_IN_FLIGHT = 7, PIECE_VECTORS = PIECE_IN_FLIGHT * LANES;

// A warp writes a token's vectors from `first` on to the mailbox.
HALYARD_INLINE void write_piece(const Call &call, const Mailbox &mailbox, u32 token, u32 first) {
    const u32 vectors = call.hidden / CHANNELS_PER_VECTOR;
    const Vector *row = reinterpret_cast<const Vector *>(call.input + token * call.row_bytes());
    Vector held[PIECE_IN_FLIGHT] = {};
    MOE_UNROLLED for (u32 i = 0; i < PIECE_IN_FLIGHT; i++)
        if (const u32 at = first + i * LANES + lane(); at < vectors) held[i] = load_once(row + at);

    char *to = call.own(mailbox.token(call.rank(), token));
    MOE_UNROLLED for (u32 i = 0; i < PIECE_IN_FLIGHT; i++) {
        const u32 at = first + i * LANES + lane();
        if (call.format == BF16) {
            if (at < vectors) reinterpret_cast<Vector *>(to)[at] = held[i];
            continue;
        }
        const Channels channels = Channels::of(held[i]);
        const Scaling scaling = Scaling::of(shared_peak(row, at, channels), call.format);
        if (at >= vectors) continue;
        reinterpret_cast<HalfVector *>(to)[at] = channels.to_fp8(scaling.factor);
        if (at % VECTORS_PER_SCALE) continue;
        char *scales = to + call.hidden;
        if (call.format == FP8_UE8M0) scales[at / VECTORS_PER_SCALE] = char(bit_cast<u32>(scaling.scale) >> 23);
        else reinterpret_cast<float *>(scales)[at / VECTORS_PER_SCALE] = scaling.scale;
    }
}

// The first block takes part only if it is alone.
HALYARD_INLINE void write_tokens(const Call &call, const Mailbox &mailbox) {
    const u32 pieces = (call.hidden / CHANNELS_PER_VECTOR + PIECE_VECTORS - 1) / PIECE_VECTORS;
    const u32 spared = blocks() > 1 ? threads() / LANES : 0;
    if (warp() < spared) return;
    HALYARD_ROLLED for (u32 job = warp() - spared; job < call.tokens * pieces; job += warps() - spared)
        write_piece(call, mailbox, job / pieces, job % pieces * PIECE_VECTORS);
}

// Whether this is the last of `count` blocks to come here. Their writes are then visible.
HALYARD_INLINE bool finishes_last(const Call &call, u32 count) {
    u32 *finished = &call.state().finished;
    bool last = false;
    sync_block();
    if (thread() == 0) {
        fence(Scope::Gpu);
        last = atomic_relaxed(Atomic::Add, finished, 1, Scope::Gpu) == count - 1;
        if (last) *finished = 0, fence(Scope::Gpu);
    }
    return any_in_block(last);
}

// A token goes to a rank once, however many of its experts are there.
HALYARD_COLD void send_copies(const Call &call, u64 round) {
    const Mailbox mailbox(call, round);
    const u32 each = call.local_experts(), bytes = channel_bytes(call) + 4 * scale_words(call);
    HALYARD_ROLLED for (u32 at = thread(); at < call.tokens * call.top_k; at += threads()) {
        if (!call.is_expert(call.ids[at])) continue;
        const u32 rank = u32(call.ids[at]) / each;
        bool repeats = false;
        for (u32 other = at - at % call.top_k; other < at; other++)
            repeats |= u64(call.ids[other]) - rank * each < each;
        const u64 token = mailbox.token(call.rank(), at / call.top_k);
        if (const Link link(call, rank); !repeats && link.needs_copies()) link.copy(token, token, bytes);
    }
    for_each_rank(call, [&](Link link, u32 rank) {
        if (link.needs_copies())
            link.copy(mailbox.sent_rolls(call.rank()), mailbox.roll(rank * each), each * mailbox.roll_bytes());
    });
}

// Gives each local expert's rows to the ranks in their order. A pair is an expert and a rank.
HALYARD_INLINE void assign_rows(const Call &call, const Mailbox &mailbox, u32 stamp, Table &starts) {
    const u32 pairs = call.experts, ranks = call.ranks(), share = (pairs + threads() - 1) / threads();
    const u32 first = least(thread() * share, pairs), end = least(first + share, pairs);
    u32 sum = 0;
    HALYARD_ROLLED for (u32 pair = first; pair < end; pair++) {
        const Link link(call, pair % ranks);
        starts[pair] = sum;
        // A masked rank's GPU may be gone, and a load from it would end this context too.
        if (link.is_masked()) continue;
        const Stamped count = load_relaxed(&mailbox.roll_from(pair % ranks, pair / ranks)->count, Scope::System);
        if (count.stamp == stamp && count.value <= call.max_tokens) sum += count.value;
        else link.give_up(OUT_OF_STEP);
    }
    const u32 before = sum_before(sum);
    HALYARD_ROLLED for (u32 pair = first; pair < end; pair++) starts[pair] += before;
    if (thread() == threads() - 1) call.ticket_count() = starts[pairs] = before + sum;
    sync_block();
}

// Writes the counts and ranges for the caller, and a ticket for each row.
HALYARD_INLINE void write_routing(const Call &call, const Mailbox &mailbox, const Table &starts) {
    const u32 pairs = call.experts, ranks = call.ranks();
    HALYARD_ROLLED for (u32 pair = thread(); pair < pairs; pair += threads()) {
        const u32 start = starts[pair];
        call.ranges()[pair] = u64(start - starts[pair - pair % ranks]) << 32 | (starts[pair + 1] - start);
        if (pair % ranks) continue;
        const int count = call.counts[pair / ranks] = starts[pair + ranks] - start;
        if (call.totals) call.totals[pair / ranks] += count;
    }
    const auto ticket = [&](u32 at) {
        u32 pair = 0;
        MOE_UNROLLED for (u32 step = MAX_EXPERTS / 2; step > 0; step /= 2)
            if (starts[least(pair + step, pairs)] <= at) pair += step;
        const u32 expert = pair / ranks, rank = pair % ranks;
        const auto *choices = reinterpret_cast<const unsigned short *>(mailbox.roll_from(rank, expert) + 1);
        const u32 row = expert * call.capacity() + at - starts[pair - rank];
        return Ticket{row, (unsigned short)rank, {load_fresh(choices + (at - starts[pair]))}};
    };
    for_each_loaded(starts[pairs], ticket, [&](u32 at, Ticket found) { call.tickets()[at] = found; });
}

// Rows are assigned while the tokens are still being written, where the rolls can be loaded ahead of them.
HALYARD_INLINE void receive_tokens(const Call &call, const Mailbox &mailbox, u64 round, Table &table) {
    for_each_rank(call, [&](Link link, u32) {
        link.await(link.is_mapped() ? LISTED + call.bank : sent_notice(call), round);
    });
    sync_block();
    bool lost_one;
    HALYARD_ROLLED do {
        assign_rows(call, mailbox, call.stamp(round), table);
        lost_one = false;
        for_each_rank(call, [&](Link link, u32) {
            if (!link.is_mapped() || link.is_masked()) return;
            link.await(sent_notice(call), round);
            lost_one |= link.is_masked();
        });
    } while (any_in_block(lost_one));
    // No sooner: blocks that sat on the SMs meanwhile could keep out a rank that shares the GPU.
    admit_successor();
    write_routing(call, mailbox, table);
}

HALYARD_INLINE void exchange_tokens(const Call &call) {
    MOE_SHARED Table table;
    State &state = call.state();
    // The first block stays out of the others' way, unless it is alone or its rolls have to be sent.
    const bool sends_copies = state.any_needs_copies, first_joins = blocks() == 1 || sends_copies;
    const u64 round = (block() == 0 ? call.round() : state.packed[call.bank]) + (call.halves & SEND);
    const Mailbox mailbox(call, round);
    if (call.halves & SEND && block() == 0) {
        write_rolls(call, mailbox, call.stamp(round), table);
        for_each_rank(call, [&](Link link, u32) {
            if (!link.needs_copies()) link.notify(LISTED + call.bank, round);
        });
        if (thread() == 0) call.round() = round;
    }
    bool receives = block() == 0;
    if (call.halves & SEND && (block() > 0 || first_joins)) {
        write_tokens(call, mailbox);
        const bool last = finishes_last(call, blocks() - !first_joins);
        // A rank that was given up before its rolls had left would wait out its deadline for them.
        if (first_joins) receives = last;
        if (last) {
            if (sends_copies) send_copies(call, round), sync_block();
            for_each_rank(call, [&](Link link, u32) { link.notify(sent_notice(call), round), link.release(); });
            if (thread() == 0) state.packed[call.bank] = round;
        }
    }
    if (call.halves & RECEIVE && receives) receive_tokens(call, mailbox, round, table);
}

// A rank that is out of step may have written anything on its roll.
HALYARD_INLINE u32 token_of(const Call &call, Ticket ticket) {
    return least(ticket.choice.token(), call.max_tokens - 1);
}

// A thread writes all of a row but its channels. An expert's scales are column-major, so the stores of
// neighbouring threads fall together.
HALYARD_INLINE void write_margin(const Call &call, const Mailbox &mailbox, Ticket ticket) {
    constexpr u32 IN_FLIGHT = 7;
    const u32 token = token_of(call, ticket), words = scale_words(call), capacity = call.capacity();
    // The last vector may reach past the scales, but not past the token's room.
    const auto *from = reinterpret_cast<const Vector *>(mailbox.token_from(ticket.rank, token) + channel_bytes(call));
    u32 *to = call.scales + u64(ticket.row / capacity) * words * capacity + ticket.row % capacity;
    call.sources()[ticket.row] = token;
    HALYARD_ROLLED for (u32 word = 0; word < words; from += IN_FLIGHT) {
        Vector held[IN_FLIGHT] = {};
        MOE_UNROLLED for (u32 i = 0; i < IN_FLIGHT; i++)
            if (word + 4 * i < words) held[i] = load_fresh(from + i);
        MOE_UNROLLED for (const Vector &vector : held) {
            const u32 scales[] = {vector.x, vector.y, vector.z, vector.w};
            MOE_UNROLLED for (u32 scale : scales) {
                if (word++ < words) *to = scale;
                to += capacity;
            }
        }
    }
}

// A warp copies a row at a time, so the work is even however the experts are loaded. Ahead of as many
// rows as a warp has threads comes one job for their margins.
HALYARD_INLINE void gather(const Call &call) {
    const u32 total = call.ticket_count(), bytes = channel_bytes(call);
    const Mailbox mailbox(call, call.round());
    HALYARD_ROLLED for (u32 job = warp();; job += warps()) {
        const u32 first = job / (LANES + 1) * LANES, turn = job % (LANES + 1);
        const u32 at = first + (turn ? turn - 1 : lane());
        // This load does not wait for the total's.
        const Ticket ticket = load_relaxed(call.tickets() + least(at, call.rows() - 1), Scope::Block);
        if (first >= total) break;
        if (at >= total) continue;
        if (turn == 0) {
            write_margin(call, mailbox, ticket);
        } else {
            const char *from = mailbox.token_from(ticket.rank, token_of(call, ticket));
            copy_row(call.output + u64(ticket.row) * bytes, from, bytes / sizeof(Vector));
        }
    }
}

} // namespace halyard::moe
