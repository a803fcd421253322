// Where a dispatch's tokens wait, and how a rank works out which rows they get.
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
    HALYARD_INLINE u64 sent_rolls(u32 rank) const { return roll(call.experts + rank * call.local_experts); }

    // What `rank` has for one of this rank's experts.
    HALYARD_INLINE const Roll *roll_from(u32 rank, u32 expert) const {
        const char *mapped = windows()[rank];
        const char *first = mapped ? mapped + roll(call.rank() * call.local_experts) : call.own(sent_rolls(rank));
        return reinterpret_cast<const Roll *>(first + expert * roll_bytes());
    }

    HALYARD_INLINE const char *token_from(u32 rank, u32 index) const {
        const char *mapped = windows()[rank];
        return (mapped ? mapped : call.own(0)) + token(rank, index);
    }

    // The block calls this, and synchronises, before those two. A masked rank's GPU may be gone, and a
    // load from it would end this context too, so its window is left out.
    static HALYARD_INLINE void find_windows(const Call &call) {
        HALYARD_ROLLED for (u32 rank = thread(); rank < call.ranks(); rank += threads()) {
            const char *mapped = call.state().peers[rank].mapped;
            windows()[rank] = Link(call, rank).is_masked() ? nullptr : mapped;
        }
    }

    static HALYARD_INLINE const char **windows() {
        MOE_SHARED const char *windows[MAX_RANKS];
        return windows;
    }
};

// A token in a mailbox is its channels, and then its scales in 4-byte words.
HALYARD_INLINE u32 channel_bytes(const Call &call) { return call.format == BF16 ? call.row_bytes() : call.hidden; }

HALYARD_INLINE u32 scale_words(const Call &call) {
    return call.format == BF16 ? 0 : call.hidden / CHANNELS_PER_SCALE / (call.format == FP8_UE8M0 ? 4 : 1);
}

// A block's shared memory, which holds one table and then another.
using Table = u32[MAX_EXPERTS + 1];
static_assert(MAX_TOKENS <= MAX_EXPERTS, "a table also has an entry for each token");

// Each of the first `size` entries, and the one after, becomes the sum of the counts before it.
template <class Count> HALYARD_INLINE void accumulate(Table &starts, u32 size, Count count) {
    const u32 share = divide_up(size, threads());
    const u32 first = least(thread() * share, size), end = least(first + share, size);
    u32 sum = 0;
    HALYARD_ROLLED for (u32 at = first; at < end; at++) {
        const u32 more = count(at);
        starts[at] = sum, sum += more;
    }
    const u32 before = sum_before(sum);
    HALYARD_ROLLED for (u32 at = first; at < end; at++) starts[at] += before;
    if (thread() == threads() - 1) starts[size] = before + sum;
    sync_block();
}

// A rank that is out of step may have written anything on its roll.
HALYARD_INLINE u32 token_of(const Call &call, Ticket ticket) {
    return least(ticket.choice.token(), call.max_tokens - 1);
}

// The last of the numbers below `count` that `fits`. Zero does, and none does after one that does not.
template <class Fits> HALYARD_INLINE u32 last_that(u32 count, Fits fits) {
    u32 found = 0;
    HALYARD_ROLLED for (u32 step = highest_bit((count - 1) | 1); step > 0; step /= 2)
        if (found + step < count && fits(found + step)) found += step;
    return found;
}

// The rows of this rank's experts, numbered without gaps. Each expert's go to the ranks in their order.
// A pair is an expert and a rank, and `starts` has each pair's first number.
struct Rows {
    const Call &call;
    const Mailbox &mailbox;
    Table &starts;
    Divisor ranks;

    HALYARD_INLINE Rows(const Mailbox &in, Table &table)
        : call(in.call), mailbox(in), starts(table), ranks(call.ranks()) {}

    HALYARD_INLINE u32 total() const { return starts[call.experts]; }
    HALYARD_INLINE u32 first_of(u32 expert) const { return starts[expert * call.ranks()]; }

    // `count_of(rank, roll)` says how many tokens are on a roll.
    template <class Count> HALYARD_INLINE void assign(Count count_of) const {
        accumulate(starts, call.experts, [&](u32 pair) {
            const u32 rank = pair % ranks;
            return count_of(rank, mailbox.roll_from(rank, pair / ranks));
        });
    }

    HALYARD_INLINE Ticket ticket(u32 number) const {
        const u32 pair = last_that(call.experts, [&](u32 pair) { return starts[pair] <= number; });
        const u32 expert = pair / ranks, rank = pair % ranks;
        const auto *choices = reinterpret_cast<const unsigned short *>(mailbox.roll_from(rank, expert) + 1);
        const u32 row = expert * call.capacity() + number - first_of(expert);
        return {row, (unsigned short)rank, {load_fresh(choices + (number - starts[pair]))}};
    }
};

} // namespace halyard::moe
