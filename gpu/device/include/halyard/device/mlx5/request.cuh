// Work requests in a ConnectX's format: a control segment, on DC an address vector, the remote
// address, and a body. Four segments make a block, and a request starts on one.
#pragma once

#include "machine.cuh"

namespace halyard::device::detail::mlx5 {

enum Opcode : u32 {
    NOP = 0x00,
    WRITE = 0x08,
    READ = 0x10,
    COMPARE_SWAP = 0x11,
    FETCH_ADD = 0x12,
    MASKED_COMPARE_SWAP = 0x14,
    MASKED_FETCH_ADD = 0x15,
    DUMP = 0x23,
    // The modifiers of a masked atomic.
    FOUR_BYTES = 8 << 24,
    EIGHT_BYTES = 9 << 24,
};

// A fenced request starts only when the queue's earlier reads and atomics are complete.
constexpr u32 SIGNALLED = 2 << 2, FENCED = 2 << 5;
constexpr u32 INLINE_DATA = 0x80000000;
constexpr u32 BLOCK_BYTES = 64;
// So many adjacent stores make one request, which then fits the 16 segments that DC allows.
constexpr u32 JOINED_STORES = 16;

// Registered memory, as one end of a request names it.
struct Place {
    u64 address;
    u32 key;
    bool in_host, exists;
};

struct Request {
    u32 opcode = NOP, flags = 0;
    bool travels = false; // It has a remote address.
    bool is_sound = true; // Its windows exist.
    u32 length = 0;       // Of the body, in segments.
    u32 stored = 0;       // The bytes of an inline store, which a neighbour's may join.
    Place remote = {};
    Segment body[3] = {};

    HALYARD_INLINE u32 segments(u32 vector) const { return 1 + (travels ? vector + 1 : 0) + length; }
    HALYARD_INLINE u32 blocks(u32 vector) const { return (segments(vector) + 3) / 4; }
};

HALYARD_INLINE Segment data(const Place &local, u32 bytes) {
    return {pair(big32(bytes), local.key), big64(local.address)};
}

HALYARD_INLINE Request nop(u32 flags = 0) { return {NOP, flags}; }

// Has the NIC read a byte, which makes its earlier writes to the same GPU visible there.
HALYARD_INLINE Request dump(const Place &local) { return {DUMP, 0, false, true, 1, 0, {}, {data(local, 1)}}; }

HALYARD_INLINE Request transfer(u32 opcode, const Place &remote, const Place &local, u32 bytes) {
    return {opcode, 0, true, remote.exists && local.exists, 1, 0, remote, {data(local, bytes)}};
}

HALYARD_INLINE Segment inline_head(u32 bytes, u64 bits) { return {big32(INLINE_DATA | bytes) | bits << 32, bits >> 32}; }

HALYARD_INLINE Request store(const Place &remote, u64 bits, u32 bytes) {
    return {WRITE, 0, true, remote.exists, 1, bytes, remote, {inline_head(bytes, bits)}};
}

// Sets both words of a cell in one write, so that no reader sees half of the change.
HALYARD_INLINE Request set_cell(const Place &cell, u64 value) {
    return {WRITE, FENCED, true, cell.exists, 2, 0, cell, {{big32(INLINE_DATA | 16), value << 32}, {value >> 32, 0}}};
}

// Xor is an add in which each bit is a field. And, or and swap compare nothing, and mask what they store.
HALYARD_INLINE Request atomic(Atomic operation, const Place &word, u32 bytes, u64 value, u64 expected,
                              const Place &result) {
    const bool adds = operation == Atomic::Add || operation == Atomic::Xor, compares = operation == Atomic::CompareSwap;
    const u64 second = operation == Atomic::Xor ? ~0ul : compares ? expected : 0;
    const u64 mask = operation == Atomic::And ? ~value : operation == Atomic::Or ? value : ~0ul;
    Request request = {adds ? MASKED_FETCH_ADD : MASKED_COMPARE_SWAP, 0, true, word.exists && result.exists, 2, 0, word,
                       {{big64(value), big64(second)}, data(result, bytes)}};
    if (bytes == 4) {
        request.opcode |= FOUR_BYTES;
        request.body[0] = {pair(big32(value), big32(second)), adds ? 0 : pair(big32(mask), compares ? ~0u : 0)};
    } else if (operation == Atomic::Add || compares) {
        request.opcode = compares ? COMPARE_SWAP : FETCH_ADD;
    } else {
        request.opcode |= EIGHT_BYTES;
        if (!adds) request.length = 3, request.body[2] = request.body[1], request.body[1] = {big64(mask), 0};
    }
    return request;
}

// Writes requests to blocks that the caller has reserved, wrapping at the queue's end.
class Pen {
  public:
    HALYARD_INLINE Pen(const SendQueue *queue, const Port *port, Shape shape)
        : blocks_(constant(&queue->blocks)), port_(port), number_(constant(&queue->number)),
          mask_((BLOCK_BYTES << shape.depth_log) - 1), vector_segments_(shape.vector_segments) {}

    // One that is not `sound` keeps its length, and does nothing.
    HALYARD_INLINE void write(u32 position, const Request &request, bool sound, u32 flags) const {
        const u32 body = head(position, request, sound ? request.opcode : NOP, request.segments(vector_segments_), flags);
        if (request.length > 0) store_segment(at(body), request.body[0]);
        if (request.length > 1) store_segment(at(body + 16), request.body[1]);
        if (request.length > 2) store_segment(at(body + 32), request.body[2]);
    }

    HALYARD_INLINE u32 joined_segments(u32 bytes) const { return 2 + vector_segments_ + (4 + bytes + 15) / 16; }

    // Writes the part of the store at `place` among `count` adjacent ones that make one request.
    HALYARD_INLINE void join(u32 position, const Request &request, u32 place, u32 count, u32 flags) const {
        const u32 bytes = request.stored, body = position * BLOCK_BYTES + (2 + vector_segments_) * 16;
        if (place == 0) {
            head(position, request, WRITE, joined_segments(count * bytes), flags);
            put<u32>(body, big32(INLINE_DATA | count * bytes));
        }
        const u32 own = body + 4 + place * bytes, low = request.body[0].low >> 32;
        if (bytes == 1) put<u8>(own, low);
        else if (bytes == 2) put<u16>(own, low);
        else put<u32>(own, low);
        if (bytes == 8) put<u32>(own + 4, request.body[0].high);
    }

  private:
    HALYARD_INLINE char *at(u32 offset) const { return blocks_ + (offset & mask_); }

    template <class T> HALYARD_INLINE void put(u32 offset, Same<T> value) const {
        store_relaxed(reinterpret_cast<T *>(at(offset)), value, Scope::Block);
    }

    // Returns where the body goes.
    HALYARD_INLINE u32 head(u32 position, const Request &request, u32 opcode, u32 segments, u32 flags) const {
        char *block = at(position * BLOCK_BYTES);
        const u64 names = pair(big32(opcode | (position & 0xffff) << 8), big32(number_ << 8 | segments));
        store_segment(block, {names, (flags | request.flags) << 24});
        if (!request.travels) return position * BLOCK_BYTES + 16;
        HALYARD_ROLLED for (u32 i = 0; i < vector_segments_; i++) store_segment(block + 16 + 16 * i, constant(port_->vector + i));
        const u32 address = position * BLOCK_BYTES + 16 + 16 * vector_segments_;
        store_segment(at(address), {big64(request.remote.address), request.remote.key});
        return address + 16;
    }

    char *blocks_;
    const Port *port_;
    u32 number_, mask_, vector_segments_;
};

} // namespace halyard::device::detail::mlx5
