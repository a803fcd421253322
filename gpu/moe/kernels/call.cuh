// What the host hands to each kernel, and how the window is laid out. src/layout.rs is the host's side.
#pragma once

#include "machine.cuh"

namespace halyard::moe {

constexpr u32 MAX_RANKS = 1024, MAX_EXPERTS = 4096, MAX_TOKENS = 4096, MAX_TOP_K = 16, BANKS = 2;
constexpr u32 CHANNELS_PER_SCALE = 128, CHANNELS_PER_VECTOR = 8;
constexpr u32 MAX_THREADS = 1024, MAX_WARPS = MAX_THREADS / 32;

// More than the blocks of any grid.
constexpr u64 PACKED_PER_ROUND = 1 << 12;

enum Format : u32 { BF16, FP8, FP8_POWER_OF_TWO, FP8_UE8M0 };
enum Operation : u32 { DISPATCH, COMBINE, BEGIN };
enum Half : u32 { SEND = 1, RECEIVE = 2 };

// The causes of a fault, beyond the statuses of the device API.
enum Cause : u32 { OUT_OF_STEP = 16, BAD_ID, NOT_DISPATCHED };

// In host memory. The host clears the cause.
struct Fault {
    u32 cause, operation, rank, token;
    long id;
};

struct Peer {
    char *mapped;        // Its window, if this rank can load from it.
    u32 masked;          // 1, or one more than the cause if the host has yet to hear of it.
    u32 needs_copies;    // It cannot load from this rank's window.
    u64 released[BANKS]; // The latest combine that it knows this rank is done with.
};

// The start of the window. Only this rank's kernels use it.
struct State {
    u32 any_indirect; // First, where the host reads it: a rank and this one do not both map the other.
    u32 any_needs_copies;
    u64 rounds[2][BANKS]; // How many dispatches and combines have been sent.
    u64 packed[BANKS];    // The dispatches again, times PACKED_PER_ROUND, as blocks fill the mailbox.
    u64 verdicts[BANKS];  // The same number, plus the clerk's `Verdict`.
    u64 received[BANKS];  // The latest combine.
    u64 claimed[BANKS];   // The latest combine that no rank needs any more.
    u32 recording;        // A lock on the fault.
    u32 finished;         // The blocks that have left a dispatch's rows to the last.
    u32 taken, relayed;   // The tickets of this combine that couriers have begun, and finished.
    Peer peers[MAX_RANKS];
};

// A token and a place among its experts.
struct Choice {
    unsigned short bits;

    static HALYARD_INLINE Choice of(u32 token, u32 slot) { return {(unsigned short)(token * MAX_TOP_K + slot)}; }
    HALYARD_INLINE u32 token() const { return bits / MAX_TOP_K; }
};

// A number that is good only in the round, and for the shape, that its stamp stands for.
struct alignas(8) Stamped {
    u32 value, stamp;
};

// The tokens that one rank has for one expert. Their choices follow it, in the order of the tokens.
struct Roll {
    Stamped count;

    HALYARD_INLINE Choice *choices() { return reinterpret_cast<Choice *>(this + 1); }
};

// Where a row of the experts came from.
struct alignas(8) Ticket {
    u32 row;
    unsigned short rank;
    Choice choice;
};

struct Call {
    Handle handle;
    Window window;
    Fault *fault;
    // Offsets in the window. Odd dispatches use a second mailbox, which follows the first.
    u64 mailbox, mailbox_bytes, returns, outputs;
    u64 argument; // For `begin`, the round to start from. For `mask`, the first rank and the end.
    u32 operation, bank, halves, fingerprint;
    u32 max_tokens, hidden, experts, local_experts, tokens, top_k, format;
    const char *input;
    const long *ids;
    const float *weights;
    char *output;
    u32 *scales;
    int *counts, *totals;
    u64 *waits;
    char *routing;

    HALYARD_INLINE u32 rank() const { return handle.rank; }
    HALYARD_INLINE u32 ranks() const { return handle.ranks; }
    // The rows of one expert, and of all of this rank's.
    HALYARD_INLINE u32 capacity() const { return ranks() * max_tokens; }
    HALYARD_INLINE u32 rows() const { return experts * max_tokens; }
    HALYARD_INLINE u64 row_bytes() const { return u64(hidden) * 2; }
    HALYARD_INLINE bool is_expert(long id) const { return u64(id) < experts; }

    HALYARD_INLINE State &state() const { return *static_cast<State *>(window.local); }
    HALYARD_INLINE u64 &round() const { return state().rounds[operation][bank]; }
    HALYARD_INLINE u32 stamp(u64 round) const { return u32(round) * 0x9e3779b1 + fingerprint; }

    template <class T = char> HALYARD_INLINE T *own(u64 offset) const {
        return reinterpret_cast<T *>(static_cast<char *>(window.local) + offset);
    }

    // What dispatch hands to combine: ranges, sources, the number of tickets, the tickets in the order
    // of their rows, and the same in the order of their tokens.
    HALYARD_INLINE u64 *ranges() const { return reinterpret_cast<u64 *>(routing); }
    HALYARD_INLINE u32 *sources() const { return reinterpret_cast<u32 *>(ranges() + experts); }
    HALYARD_INLINE u32 &ticket_count() const { return sources()[rows()]; }
    HALYARD_INLINE Ticket *tickets() const { return reinterpret_cast<Ticket *>(sources() + (rows() | 1) + 1); }
    HALYARD_INLINE Ticket *tickets_by_token() const { return tickets() + rows(); }
};

static_assert(sizeof(Call) == 320 && sizeof(Fault) == 24 && sizeof(State) <= 64 << 10, "see src/layout.rs");

// Keeps the first fault since the host last cleared one, and says whether that is this one.
HALYARD_COLD bool report(const Call &call, u32 cause, u32 rank, u32 token = 0, long id = 0) {
    u32 *recording = &call.state().recording;
    if (atomic_relaxed(Atomic::Swap, recording, 1, Scope::Gpu)) return false;
    fence(Scope::Gpu);
    Fault *fault = call.fault;
    const bool is_first = load_acquire(&fault->cause, Scope::System) == 0;
    if (is_first) {
        fault->operation = call.operation, fault->rank = rank, fault->token = token, fault->id = id;
        store_release(&fault->cause, cause, Scope::System);
    }
    store_release(recording, 0, Scope::Gpu);
    return is_first;
}

} // namespace halyard::moe
