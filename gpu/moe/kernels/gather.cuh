// The end of a dispatch: tokens are copied from the ranks' mailboxes straight to their rows.
//
// Where all ranks map each other, blocks do not wait for the clerk: each works out the rows for itself,
// and watches the mailboxes fill. The clerk keeps the deadlines, and ends their waits by a mask.
#pragma once

#include "mailbox.cuh"

namespace halyard::moe {

// Whether the rows stand as the blocks have gathered them, or the last block is to gather them all.
enum Verdict : u32 { OPEN, STANDS, REDO };

HALYARD_INLINE void give_verdict(const Call &call, u64 round, Verdict verdict) {
    store_relaxed(&call.state().verdicts[call.bank], round * PACKED_PER_ROUND + verdict, Scope::Gpu);
}

HALYARD_INLINE Verdict verdict_on(const Call &call, u64 round) {
    const u64 verdict = load_relaxed(&call.state().verdicts[call.bank], Scope::Gpu) - round * PACKED_PER_ROUND;
    return verdict <= REDO ? Verdict(verdict) : OPEN;
}

HALYARD_INLINE bool has_packed(const Call &call, const void *window, u64 round) {
    const u64 *packed = &static_cast<const State *>(window)->packed[call.bank];
    return has_reached(load_acquire(packed, Scope::System), round * PACKED_PER_ROUND);
}

// Whether `rank` has filled its mailbox, or is no longer waited for.
HALYARD_INLINE bool is_settled(const Call &call, u32 rank, u64 round) {
    const char *window = Mailbox::windows()[rank];
    return !window || has_packed(call, window, round) ||
           load_relaxed(&call.state().peers[rank].masked, Scope::Gpu) || verdict_on(call, round) == REDO;
}

// How many tokens are on a roll. Its stamp vouches for the count alone, which comes well before them.
HALYARD_INLINE u32 await_count(const Call &call, u32 rank, const Roll *roll, u64 round) {
    HALYARD_ROLLED for (bool settled = false;; settled = is_settled(call, rank, round)) {
        const Stamped count = load_relaxed(&roll->count, Scope::System);
        if (load_relaxed(&call.state().peers[rank].masked, Scope::Gpu)) return 0;
        if (count.stamp == call.stamp(round)) return least(count.value, call.max_tokens);
        if (settled) return 0;
    }
}

// A row's margin is its source and its scales, which are column-major. A warp writes a band of an
// expert's rows, and a part of their margins.
struct Margins {
    static constexpr u32 PART_VECTORS = 2, PART_WORDS = 4 * PART_VECTORS, SECTOR_WORDS = 8;
    const Call &call;
    const Rows &rows;

    // This numbering leaves gaps, and needs no table of its own.
    HALYARD_INLINE u32 first_band(u32 expert) const { return rows.first_of(expert) / LANES + expert; }
    HALYARD_INLINE u32 parts() const { return call.format == BF16 ? 1 : divide_up(scale_words(call), PART_WORDS); }
    HALYARD_INLINE u32 jobs() const { return first_band(call.local_experts) * parts(); }

    HALYARD_INLINE void write(u32 job) const {
        const u32 band = job / parts(), first = job % parts() * PART_WORDS;
        const u32 expert = last_that(call.local_experts, [&](u32 expert) { return first_band(expert) <= band; });
        const u32 place = (band - first_band(expert)) * LANES + lane(), words = scale_words(call);
        const u32 count = rows.first_of(expert + 1) - rows.first_of(expert), capacity = call.capacity();
        // Zeroes fill the last sector, since memory reads one before it writes a part of it.
        if (place >= least(divide_up(count, SECTOR_WORDS) * SECTOR_WORDS, capacity)) return;
        Vector held[PART_VECTORS] = {};
        u32 token = 0;
        if (place < count) {
            const Ticket ticket = rows.ticket(rows.first_of(expert) + place);
            token = token_of(call, ticket);
            // The last vector may reach past the scales, but not past the token's room.
            const char *scales = rows.mailbox.token_from(ticket.rank, token) + call.hidden;
            MOE_UNROLLED for (u32 i = 0; i < PART_VECTORS; i++)
                if (first + 4 * i < words) held[i] = load_fresh(reinterpret_cast<const Vector *>(scales) + first / 4 + i);
        }
        if (first == 0) call.sources()[expert * capacity + place] = token;
        u32 *to = call.scales + (u64(expert) * words + first) * capacity + place;
        MOE_UNROLLED for (u32 i = 0; i < PART_WORDS; i++) {
            const Vector &vector = held[i / 4];
            const u32 scales[] = {vector.x, vector.y, vector.z, vector.w};
            if (first + i < words) store_streaming(to + i * capacity, scales[i % 4]);
        }
    }
};

// This warp is `own` of `all`. It copies a piece of a row at a time, so the work is even however the
// experts are loaded.
HALYARD_INLINE void gather_share(const Call &call, u64 round, u32 own, u32 all, Table &starts) {
    const Mailbox mailbox(call, round);
    const Rows rows(mailbox, starts);
    const u32 bytes = channel_bytes(call), vectors = bytes / sizeof(Vector), pieces = divide_up(vectors, PIECE_VECTORS);
    rows.assign([&](u32 rank, const Roll *roll) { return await_count(call, rank, roll, round); });
    // Half of the warps start on the margins, while the others keep memory busy.
    const Margins margins = {call, rows};
    const u32 copies = rows.total() * pieces, first_margin = least(all / 2, copies), between = margins.jobs();
    HALYARD_ROLLED for (u32 rank = thread(); rank < call.ranks(); rank += threads())
        while (!is_settled(call, rank, round)) {}
    sync_block();
    admit_successor();

    HALYARD_ROLLED for (u32 job = own; job < copies + between; job += all) {
        if (job - first_margin < between) {
            margins.write(job - first_margin);
            continue;
        }
        const u32 copy = job < first_margin ? job : job - between;
        const Ticket ticket = rows.ticket(copy / pieces);
        const char *from = mailbox.token_from(ticket.rank, token_of(call, ticket));
        copy_piece(call.output + u64(ticket.row) * bytes, from, copy % pieces * PIECE_VECTORS, vectors);
    }
}

// For blocks that start once the clerk is done.
HALYARD_INLINE void gather(const Call &call) {
    MOE_SHARED Table starts;
    Mailbox::find_windows(call);
    sync_block();
    gather_share(call, call.round(), warp(), warps(), starts);
}

// Whether this is the last block to come here. The others' writes are then visible.
HALYARD_INLINE bool finishes_last(const Call &call) {
    u32 *finished = &call.state().finished;
    bool last = false;
    sync_block();
    if (thread() == 0) {
        fence(Scope::Gpu);
        last = atomic_relaxed(Atomic::Add, finished, 1, Scope::Gpu) == blocks() - 1;
        if (last) fence(Scope::Gpu), *finished = 0;
    }
    return any_in_block(last);
}

// Every block ends with this.
HALYARD_INLINE void follow_verdict(const Call &call, u64 round, Table &starts) {
    // The last warp has the fewest jobs.
    Verdict verdict = STANDS;
    while (thread() == threads() - 1 && (verdict = verdict_on(call, round)) == OPEN) pause();
    if (!any_in_block(verdict == REDO) || !finishes_last(call)) return;
    Mailbox::find_windows(call);
    sync_block();
    gather_share(call, round, warp_in_block(), warps_in_block(), starts);
}

} // namespace halyard::moe
