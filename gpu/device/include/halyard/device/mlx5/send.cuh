// How any number of threads post to one send queue. The threads of a warp share one ticket.
#pragma once

#include "wait.cuh"

namespace halyard::device::detail::mlx5 {

// Blocks that a poster has reserved.
struct Claim {
    u64 ticket;
    bool has_turn, has_room;
};

HALYARD_INLINE Claim reserve(SendQueue *queue, Shape shape, u32 blocks) {
    // These four travel together. Without contention the turn is then already known to be ours.
    const u64 turn = load_relaxed(&queue->turn, Scope::Gpu), completed = load_relaxed(&queue->completed, Scope::Gpu);
    const u32 failed = load_relaxed(reinterpret_cast<const u32 *>(&queue->failure), Scope::Gpu);
    const u64 ticket = atomic_relaxed(Atomic::Add, &queue->reserved, blocks, Scope::Gpu);
    const bool has_room = (ticket & POSITION) + blocks <= completed + (1u << shape.depth_log) && !failed;
    return {ticket, (turn & (TICKET | UNLISTED)) == ticket, has_room};
}

// Giving up leaves a gap that no record ever passes, so no signal outruns lost data.
HALYARD_INLINE Trouble find_room(SendQueue *queue, State *state, const Claim &claim, u32 blocks) {
    return claim.has_room ? 0 : await_room(queue, state, claim.ticket, blocks);
}

HALYARD_INLINE Trouble publish(SendQueue *queue, State *state, Shape shape, const Claim &claim, u32 blocks, u32 tail, bool more) {
    const u32 end = u32(claim.ticket) + blocks;
    const bool is_due = (end ^ u32(claim.ticket)) >> (shape.depth_log - 3), in_host = shape.flags & Shape::IN_HOST;
    bool rings = is_due || !more;
    const Doorbell doorbell(queue);
    fence_for_nic(in_host);
    if (!claim.has_turn) {
        const Bell bell = is_due ? Bell::Now : more ? Bell::Later : Bell::UnlessFollowed;
        const Trouble trouble = await_turn(queue, state, claim.ticket, blocks, bell);
        if (trouble > SILENT) return trouble;
        rings = trouble != SILENT;
    }
    if (rings) doorbell.announce(end, in_host);
    // An atomic, so that whoever takes a later turn also acquires the blocks of earlier ones.
    atomic_relaxed(Atomic::Swap, &queue->turn, (claim.ticket + blocks) | u64(tail) << TAIL_SHIFT | (rings ? 0 : UNRUNG), Scope::Gpu);
    return 0;
}

// Posts a request of one block that goes to no peer. `request()` is called once there is room.
template <class Make> HALYARD_INLINE Trouble post_local(SendQueue *queue, State *state, u64 &mark, Make request) {
    const Claim claim = reserve(queue, queue->shape, 1);
    if (const Trouble trouble = find_room(queue, state, claim, 1)) return trouble;
    Pen(queue, nullptr, queue->shape).write(claim.ticket, request(), true, SIGNALLED);
    mark = (claim.ticket & POSITION) + 1;
    return publish(queue, state, queue->shape, claim, 1, 0, false);
}

// Whether each of the mates stores just behind the one before it.
HALYARD_INLINE bool are_adjacent(const Mates &mates, const Request &store, int rank) {
    const u64 start = store.remote.address - mates.place() * store.stored;
    const u64 target = pair(store.remote.key, rank << 4 | store.stored);
    return mates.all((mates.first(start) == start) & (mates.first(target) == target) & (store.stored != 0) & store.is_sound);
}

// Posts `request`, and directly behind it `signal` if that travels. They are complete when
// `completed` reaches `mark`.
template <bool MayJoin>
HALYARD_INLINE Trouble post(SendQueue *queue, State *state, Shape shape, const Port *port, int rank, const Request &request,
                            const Request &signal, bool more, u64 &mark) {
    const u32 vector = shape.vector_segments;
    const Pen pen(queue, port, shape);
    const u32 own = request.blocks(vector) + (signal.travels ? signal.blocks(vector) : 0);
    u32 tail = (signal.travels ? signal.blocks(vector) : request.blocks(vector)) - 1;
    const Mates mates(reinterpret_cast<u64>(queue) | own | tail << 3 | more << 4 | signal.travels << 5);
    const bool sound = request.is_sound && signal.is_sound;
    const Trouble outcome = sound ? 0 : trouble(Status::Invalid, HALYARD_DEVICE_COMPLETION, rank);
    const auto write = [&](u32 position, u32 ending) {
        pen.write(position, request, sound, signal.travels ? 0 : ending);
        if (signal.travels) pen.write(position + request.blocks(vector), signal, sound, ending);
    };

    // A group posts through its leader, which mostly has nothing to wait for. That gets straight
    // code, since a lone thread pays tens of cycles for each branch that it takes.
    Claim claim = {};
    if (mates.size() == 1) {
        claim = reserve(queue, shape, own);
        if (usually(claim.has_room, claim.has_turn)) {
            write(claim.ticket, SIGNALLED);
            mark = (claim.ticket & POSITION) + own - tail;
            return publish(queue, state, shape, claim, own, tail, more), outcome;
        }
    }

    const u32 place = mates.place(), size = mates.size();
    u32 start = own * place, blocks = own * size;
    const bool joins = MayJoin && size > 1 && !signal.travels && are_adjacent(mates, request, rank);
    const u32 last_run = (size - 1) % JOINED_STORES + 1;
    if (joins) {
        const u32 full = (pen.joined_segments(JOINED_STORES * request.stored) + 3) / 4;
        tail = (pen.joined_segments(last_run * request.stored) - 1) / 4;
        start = place / JOINED_STORES * full, blocks = (size - 1) / JOINED_STORES * full + tail + 1;
    }

    if (size > 1 && place == 0) claim = reserve(queue, shape, blocks);
    Trouble result = place == 0 ? find_room(queue, state, claim, blocks) : 0;
    if (size > 1) result = mates.first(result), claim.ticket = mates.first(claim.ticket);
    if (result) return result;

    const u32 position = u32(claim.ticket) + start;
    if (joins) {
        const bool is_last = size - place <= last_run;
        pen.join(position, request, place % JOINED_STORES, is_last ? last_run : JOINED_STORES, is_last ? SIGNALLED : 0);
    } else {
        write(position, place == size - 1 ? SIGNALLED : 0);
    }

    mark = (claim.ticket & POSITION) + blocks - tail;
    if (size > 1) mates.sync();
    if (place == 0) result = publish(queue, state, shape, claim, blocks, tail, more);
    // A mate that goes on to wait must find its blocks published.
    if (size > 1) mates.sync(), result = mates.first(result);
    return result ? result : outcome;
}

} // namespace halyard::device::detail::mlx5
