// The waits on one send queue: for room, for a turn, and for completions.
//
// A poster takes a ticket for its blocks from `reserved`, and may publish them when `turn` shows
// that ticket. The holder of the turn alone touches the doorbell record, so the record only rises
// and needs no lock.
//
// A real call would cost a kernel the callee's registers on top of its own. So these are inlined,
// and to keep that short a wait only returns its trouble, which the route records in one place.
#pragma once

#include "../watch.cuh"
#include "request.cuh"

namespace halyard::device::detail::mlx5 {

using State = halyard_device_state;

// A ticket is a count of blocks, and in its top bits a count of the turns taken with no blocks.
constexpr u64 POSITION = (1ul << 56) - 1, EMPTY_TURN = 1ul << 62, TICKET = POSITION | 3 * EMPTY_TURN;
// The turn also holds how many blocks the latest request has beyond its first, whether a doorbell
// is owed, and whether the queue's `bit` is clear.
constexpr u32 TAIL_SHIFT = 56;
constexpr u64 UNRUNG = 1ul << 60, UNLISTED = 1ul << 61;

constexpr u32 ENTRY_REQUEST = 0x0, ENTRY_INVALID = 0xf, SYNDROME_FLUSHED = 0x05;

// The value of `completed` at which all before this turn is complete.
HALYARD_INLINE u64 mark_of(u64 turn) { return (turn & POSITION) - (turn >> TAIL_SHIFT & 7); }

HALYARD_INLINE bool is_turn_of(u64 turn, u64 ticket) { return (turn & TICKET) == ticket; }

// Zero, or why a call fails. From bit 0: a queue's failure code or the blocks still awaited 20,
// status 4, subject 8, peer 32.
using Trouble = u64;

HALYARD_INLINE Trouble trouble(Status status, u32 subject, int peer, u32 number = 0) {
    return pair(number | u32(status) << 20 | subject << 24, peer);
}

HALYARD_INLINE Status status_of(Trouble trouble) { return Status(trouble >> 20 & 15); }

HALYARD_INLINE Status report(const Watch &watch, Trouble trouble) {
    if (!trouble) return Status::Ok;
    const u32 number = trouble & 0xfffff;
    const bool waited = status_of(trouble) <= Status::Aborted;
    return watch.fail(status_of(trouble), trouble >> 24 & 0xff, trouble >> 32, 0, 0, waited ? number : 0, waited ? 0 : number);
}

HALYARD_INLINE Trouble failure_of(const SendQueue *queue, State *state) {
    const u64 failure = load_relaxed(&queue->failure, Scope::Gpu);
    if (!failure) return 0;
    const int peer = failure >> 32;
    const bool is_lost = peer != ANY_RANK && Watch{state, nullptr, 0}.is_lost(peer);
    return trouble(is_lost ? Status::PeerLost : Status::Failed, HALYARD_DEVICE_COMPLETION, peer, failure);
}

// On DC only the request says whom it was for, by the rank that ends its DC key. One that was
// flushed may be for another rank than the one at fault.
HALYARD_INLINE void note_failure(SendQueue *queue, u32 position) {
    int peer = queue->rank;
    const u32 *request = reinterpret_cast<u32 *>(queue->blocks + (position & ((1u << queue->shape.depth_log) - 1)) * BLOCK_BYTES);
    const u32 opcode = load_relaxed(request, Scope::Gpu) >> 24;
    if (peer == ANY_RANK && opcode != NOP && opcode != DUMP) peer = big32(load_relaxed(request + 5, Scope::Gpu)) & 0xffff;
    const u32 syndromes = load_relaxed(queue->entry + 6, Scope::System) >> 48;
    if (syndromes >> 8 == SYNDROME_FLUSHED) peer = queue->rank;
    atomic_relaxed(Atomic::CompareSwap, &queue->failure, pair(1 << 16 | syndromes, peer), Scope::Gpu, 0);
}

// Brings `completed` up to date, and returns it. Any number of threads may do so at once.
//
// An entry counts in 16 bits. It is read after the known count and so is no older, which makes
// their difference exact, or too small if the reader slept through a whole wrap.
HALYARD_INLINE u64 poll(SendQueue *queue) {
    const u64 *entry = constant(&queue->entry);
    const u64 known = load_acquire(&queue->completed, Scope::Gpu);
    const u32 end = big32(load_acquire(entry + 7, Scope::System) >> 32), opcode = end >> 4 & 0xf, counter = end >> 16;
    if (opcode != ENTRY_REQUEST) {
        if (opcode != ENTRY_INVALID) note_failure(queue, counter);
        return known;
    }
    const u64 completed = known + u16(counter + 1 - known);
    if (completed == known) return known;
    // Whoever reads the new count must also see what those requests fetched.
    fence(Scope::Gpu);
    atomic_relaxed(Atomic::CompareSwap, &queue->completed, completed, Scope::Gpu, known);
    return completed;
}

// Waits until `done()`, unless the queue fails first.
template <class Done> HALYARD_INLINE Trouble until(SendQueue *queue, State *state, u32 subject, u32 mark, Done done) {
    const int peer = constant(&queue->rank);
    bool is_done;
    const Status status = Watch{state, nullptr, 0}.until({peer}, [&] {
        return (is_done = done()) || load_relaxed(&queue->failure, Scope::Gpu);
    });
    if (is_done) return 0;
    if (status == Status::Ok) return failure_of(queue, state);
    if (status == Status::PeerLost) return trouble(status, HALYARD_DEVICE_COMPLETION, peer);
    return trouble(status, subject, peer, u16(mark - load_relaxed(&queue->completed, Scope::Gpu)));
}

// A queue's doorbell and its record. It is made before a fence, which hides the time to load it.
class Doorbell {
  public:
    HALYARD_INLINE explicit Doorbell(const SendQueue *queue)
        : word_(constant(&queue->doorbell)), record_(constant(&queue->record)), number_(constant(&queue->number)) {}

    // The caller has the turn, and the NIC can see all blocks before `end`.
    HALYARD_INLINE void announce(u32 end, bool in_host) const {
        store_relaxed(record_, big32(end & 0xffff), Scope::System);
        fence_for_nic(in_host);
        if (word_) ring(word_, pair(big32((end & 0xffff) << 8), big32(number_ << 8)));
    }

  private:
    u64 *word_;
    u32 *record_, number_;
};

// Takes a turn with no blocks, if `turn` is current and nobody has a ticket. Between two posts there
// is at most one to ring and one to unlist, so a stale `turn` never matches.
HALYARD_INLINE bool take_empty_turn(SendQueue *queue, u64 turn) {
    const u64 ticket = turn & TICKET;
    return atomic_relaxed(Atomic::CompareSwap, &queue->reserved, ticket + EMPTY_TURN, Scope::Gpu, ticket) == ticket;
}

// Rings a doorbell that is owed, unless a poster is on its way.
HALYARD_INLINE void ring_if_stalled(SendQueue *queue) {
    const u64 turn = load_relaxed(&queue->turn, Scope::Gpu);
    if (!(turn & UNRUNG) || !take_empty_turn(queue, turn)) return;
    const bool in_host = queue->shape.flags & Shape::IN_HOST;
    const Doorbell doorbell(queue);
    fence_for_nic(in_host);
    doorbell.announce(turn, in_host);
    store_relaxed(&queue->turn, turn + EMPTY_TURN - UNRUNG, Scope::Gpu);
}

// Clears the bit of an idle queue. Without a turn, that could undo a poster's setting it.
HALYARD_INLINE void unlist(SendQueue *queue, u64 turn) {
    if (turn & UNLISTED || !take_empty_turn(queue, turn)) return;
    fence(Scope::Gpu);
    atomic_relaxed(Atomic::And, queue->busy, ~queue->bit, Scope::Gpu);
    store_release(&queue->turn, ((turn + EMPTY_TURN) | UNLISTED) & ~UNRUNG, Scope::Gpu);
}

// Only the poster that is next looks at the completion queue, which may be across the bus.
HALYARD_INLINE Trouble await_room(SendQueue *queue, State *state, u64 ticket, u32 blocks) {
    if (const Trouble failure = failure_of(queue, state)) return failure;
    const u64 mark = (ticket & POSITION) + blocks - (1u << queue->shape.depth_log);
    return until(queue, state, HALYARD_DEVICE_ROOM, mark, [&] {
        const u64 completed = load_relaxed(&queue->completed, Scope::Gpu), turn = load_relaxed(&queue->turn, Scope::Gpu);
        return completed >= mark || (is_turn_of(turn, ticket) && poll(queue) >= mark);
    });
}

// A doorbell may be left to a later poster, but never past a multiple of an eighth of the queue.
// What is unrung then never keeps the next poster from finding room.
enum class Bell : u32 { Later, UnlessFollowed, Now };

// What `await_turn` returns if the caller has the turn and is not to ring. Zero says to ring.
constexpr Trouble SILENT = 1;

HALYARD_INLINE Trouble await_turn(SendQueue *queue, State *state, u64 ticket, u32 blocks, Bell bell) {
    bool is_followed, is_unlisted;
    const Trouble trouble = until(queue, state, HALYARD_DEVICE_ROOM, ticket, [&] {
        const u64 reserved = load_relaxed(&queue->reserved, Scope::Gpu), turn = load_relaxed(&queue->turn, Scope::Gpu);
        is_followed = u32(reserved) != u32(ticket) + blocks, is_unlisted = turn & UNLISTED;
        return is_turn_of(turn, ticket);
    });
    if (trouble) return trouble;
    if (is_unlisted) {
        fence(Scope::Gpu);
        atomic_relaxed(Atomic::Or, queue->busy, queue->bit, Scope::Gpu);
    }
    const bool rings = bell == Bell::Now || (bell == Bell::UnlessFollowed && !is_followed);
    // The record is about to announce the blocks of earlier posters too.
    if (rings || is_unlisted) fence_for_nic(queue->shape.flags & Shape::IN_HOST);
    return rings ? 0 : SILENT;
}

// Waits for requests that are published.
HALYARD_INLINE Trouble await_mark(SendQueue *queue, State *state, u64 mark) {
    return until(queue, state, HALYARD_DEVICE_COMPLETION, mark, [&] {
        return poll(queue) >= mark || (ring_if_stalled(queue), false);
    });
}

} // namespace halyard::device::detail::mlx5
