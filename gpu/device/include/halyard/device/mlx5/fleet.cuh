// A rank's queues and keys, as one context finds them.
#pragma once

#include "../watch.cuh"
#include "request.cuh"

namespace halyard::device::detail::mlx5 {

// A place in some rank's part of a window.
struct Spot {
    u64 offset;
    u32 window;
};

// One of a context's lanes, and the NIC that it is on.
struct Lane {
    u16 index, nic;

    // Two NICs' atomics are not atomic with each other, so all go through the first.
    HALYARD_INLINE Lane for_atomics() const { return {u16(index - nic), 0}; }
};

struct Fleet {
    Watch watch;
    Root *root;
    u64 word;
    int rank, ranks;

    static HALYARD_INLINE Fleet of(const Handle &handle, u32 context) {
        return {{handle.state, handle.fault, context}, static_cast<Root *>(handle.route_state), afresh(handle.route_word),
                handle.rank, handle.ranks};
    }

    HALYARD_INLINE Shape shape() const { return from_bits<Shape>(word); }
    HALYARD_INLINE bool has(Shape::Flag flag) const { return shape().flags & flag; }
    HALYARD_INLINE u32 lanes() const { return shape().exclusive + shape().shared; }
    HALYARD_INLINE u32 lane_length() const { return shape().vector_segments ? 1 : ranks; }

    HALYARD_INLINE Lane own_lane() const {
        if (lanes() == 1) return {};
        const u32 number = poster(shape().mapping), exclusive = shape().exclusive;
        const u32 index = number < exclusive ? number : exclusive + (number - exclusive) % shape().shared;
        return {u16(index), u16(index % shape().nics)};
    }

    HALYARD_INLINE Port *port(int owner, u32 nic) const {
        return reinterpret_cast<Port *>(root + 1) + (owner * shape().nics + nic);
    }

    HALYARD_INLINE SendQueue *queues() const { return reinterpret_cast<SendQueue *>(port(ranks, 0)); }

    HALYARD_INLINE SendQueue *queue(u32 lane, int to) const {
        return queues() + ((watch.context * lanes() + lane) * lane_length() + (shape().vector_segments ? 0 : to));
    }

    // How many bytes from `offset` lie in its chunk.
    HALYARD_INLINE u32 chunk_left(u64 offset) const { return (1u << shape().chunk_log) - in_chunk(offset); }

    HALYARD_INLINE Place remote(int owner, u32 nic, Spot at) const {
        const Key key = find(owner, nic, at.window, at.offset);
        return place(key, key.remote, at.offset);
    }

    HALYARD_INLINE Place local(u32 nic, Spot at) const {
        const Key key = find(rank, nic, at.window, at.offset);
        return place(key, key.local, at.offset);
    }

    HALYARD_INLINE Place scratch() const {
        const Key key = constant(&port(rank, 0)->scratch);
        return {key.address, key.local, false, true};
    }

  private:
    HALYARD_INLINE u32 in_chunk(u64 offset) const { return u32(offset) & ((1u << shape().chunk_log) - 1); }

    HALYARD_INLINE Place place(const Key &chunk, u32 key, u64 offset) const {
        return {(chunk.address & ~1ul) + in_chunk(offset), key, bool(chunk.address & 1), chunk.address != 0};
    }

    HALYARD_INLINE Key find(int owner, u32 nic, u32 window, u64 offset) const {
        const Key *key = port(owner, nic)->keys + window;
        if (const u32 chunk = offset >> shape().chunk_log)
            if (const Key *chunks = constant(root->chunks + window))
                key = chunks + (chunk * ranks + owner) * shape().nics + nic;
        return constant(key);
    }
};

} // namespace halyard::device::detail::mlx5
