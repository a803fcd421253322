// The memory in which the mlx5 plugin describes a rank's queues. A test holds it to the plugin's.
//
// A fence that acquires empties the nearest cache, so each dependent load after one costs a trip to the next.
// All that a post needs therefore lies at addresses that follow from the handle alone.
#pragma once

#include "../types.cuh"

namespace halyard::device::detail::mlx5 {

using u8 = unsigned char;
using u16 = unsigned short;

constexpr u32 WINDOWS = 64;
// The operations that one counter can be waiting for.
constexpr u32 TALLIES = 32;

// The handle's `route_word`. A context has `exclusive + shared` lanes, and lane `l` is on the NIC
// `l % nics`. A lane is one DC queue, or an RC queue for each rank.
struct Shape {
    enum Mapping : u8 { BY_BLOCK, BY_SM, BY_WARP };
    enum Flag : u8 { IN_HOST = 1, DUMPS = 2, BIG_ENDIAN_FETCHES = 4 };

    u8 depth_log, chunk_log;
    u8 vector_segments; // 0 for RC.
    u8 nics, exclusive, shared, mapping, flags;
};

// The unit of a work request.
struct alignas(16) Segment {
    u64 low, high;
};

// A registered chunk. The keys are big-endian, and `local` is set only for the rank's own.
struct alignas(16) Key {
    u64 address; // Zero if there is none. Bit 0 marks host memory.
    u32 remote, local;
};

// One NIC of one rank.
struct alignas(128) Port {
    Segment vector[3];
    Key scratch;       // For DUMPs, and for results that nobody wants.
    Key keys[WINDOWS]; // Each window's first chunk.
};

struct alignas(128) SendQueue {
    char *blocks;
    u32 *record; // Its send word.
    u64 *doorbell; // Null if a host thread watches the record and rings.
    u32 number;
    int rank;           // ANY_RANK for DC.
    const u64 *entry;   // The one entry of its collapsed completion queue.
    u64 *busy;          // A context has a bit for each of its queues that may have work.
    u64 bit;
    Shape shape;
    u64 reserved, turn; // See wait.cuh.
    u64 completed;      // One past the first block of the latest request known to be complete.
    u64 failure;        // Zero, or a code for the plugin to explain, with the rank from bit 32.
};

// The handle's `route_state`. The ports follow, by rank, and then the queues, by context and lane.
struct alignas(128) Root {
    const Key *chunks[WINDOWS]; // By chunk, rank and NIC.
    u64 *tallies;               // Zero, or a queue's index plus one from bit 48, and a position.
};

} // namespace halyard::device::detail::mlx5
