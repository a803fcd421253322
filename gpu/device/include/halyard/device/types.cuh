// The values that calls take and return: places, signals, options, teams and statuses.
#pragma once

#include "memory.cuh"

namespace halyard::device {

using Handle = halyard_device_handle;
using Window = halyard_window;
using Team = halyard_team;

enum class Status : u32 {
    Ok = HALYARD_DEVICE_OK,
    TimedOut = HALYARD_DEVICE_TIMED_OUT,
    Aborted = HALYARD_DEVICE_ABORTED,
    PeerLost = HALYARD_DEVICE_PEER_LOST,
    Invalid = HALYARD_DEVICE_INVALID,
    NoRoute = HALYARD_DEVICE_NO_ROUTE,
    Failed = HALYARD_DEVICE_FAILED,
};

// How a rank is reached. Each is also a bit in the mask of routes that a kernel is compiled with.
constexpr u32 DIRECT = HALYARD_ROUTE_DIRECT, PROXY = HALYARD_ROUTE_PROXY, MLX5 = HALYARD_ROUTE_MLX5;
constexpr u32 ALL_ROUTES = DIRECT | PROXY | MLX5;

constexpr int ANY_RANK = -1;
constexpr int NO_COUNTER = -1;

namespace detail {

// Whether `bytes` at `offset` lie within `size`, and the place is `open`.
HALYARD_INLINE bool fits(u64 offset, u64 bytes, u64 size, bool open = true) {
    u64 offsets = open && bytes <= size ? size - bytes + 1 : 0;
    // Hidden from the optimiser, this moves out of a loop whole, and leaves one comparison behind.
    HALYARD_HIDE(offsets);
    return offset < offsets;
}

} // namespace detail

// A place in this rank's part of a window.
struct Local {
    char *pointer;
    u64 offset, size;
    u32 window;

    HALYARD_INLINE Local operator+(u64 bytes) const {
        return {pointer + bytes, offset + bytes, size, window};
    }
    HALYARD_INLINE bool holds(u64 bytes) const { return detail::fits(offset, bytes, size); }
};

HALYARD_INLINE Local local(const Window &window, u64 offset = 0) {
    return {static_cast<char *>(window.local) + offset, offset, window.size, window.index};
}

// A place in some rank's part of a window, from `Context::at`. Making one reads a table, so a tight
// loop makes it once and adds offsets.
struct Remote {
    char *base;
    u64 offset, size;
    u32 window;
    int rank;
    u32 route, atomic_route; // The route is 0 if there is no such rank.

    HALYARD_INLINE Remote operator+(u64 bytes) const {
        return {base, offset + bytes, size, window, rank, route, atomic_route};
    }
    HALYARD_INLINE bool holds(u64 bytes) const { return detail::fits(offset, bytes, size); }
    // For the caller's own loads and stores. It is null unless the route is direct.
    template <class T = char> HALYARD_INLINE T *pointer() const {
        return route == DIRECT ? reinterpret_cast<T *>(base + offset) : nullptr;
    }
};

// An update of a 64-bit signal at a rank. The default is none.
struct Signal {
    enum Kind : u32 { None, Add, Set };
    Kind kind = None;
    u64 value = 0;
    Remote word = {};

    HALYARD_INLINE bool is_indexed() const { return word.window == 0; }
};

// `word` is from `Context::signal_at`, or is any aligned word of a window.
HALYARD_INLINE Signal add(const Remote &word, u64 value) { return {Signal::Add, value, word}; }
HALYARD_INLINE Signal increment(const Remote &word) { return add(word, 1); }
HALYARD_INLINE Signal set(const Remote &word, u64 value) { return {Signal::Set, value, word}; }

// Whether a signal has come as far as `expected`, also when it has wrapped around.
HALYARD_INLINE bool has_reached(u64 seen, u64 expected) { return long(seen - expected) >= 0; }

struct Options {
    // The scope at which the group has already released all its earlier writes.
    Scope given = Scope::Thread;
    // The scope at which they must be released before the operation, beyond what it needs itself.
    Scope required = Scope::Thread;
    // Another operation to the same rank follows at once, so this one may wait for it.
    bool more = false;
    // The counter that rises by one when the operation is done with its local memory.
    int counter = NO_COUNTER;
    // No other group uses this context meanwhile, which spares the queue an atomic.
    bool exclusive = false;
};

struct Wait {
    // The rank that is to end the wait. Its loss ends the wait too, and a fault names it.
    int from = ANY_RANK;
    // Zero means the communicator's.
    u64 timeout_ns = 0;
};

// The world rank of a team's member.
HALYARD_INLINE int member(const Team &team, int index) { return team.first + index * team.stride; }

// The members `first`, `first + stride`, ... of `parent`, or an empty team if it lacks any of them.
HALYARD_INLINE Team strided(const Team &parent, int first, int stride, int size) {
    if (first < 0 || stride < 1 || size < 1 || first + long(size - 1) * stride >= parent.size)
        return {0, 1, 0, -1};
    const int past = parent.index - first;
    const bool inside = past >= 0 && past % stride == 0 && past / stride < size;
    return {member(parent, first), parent.stride * stride, size, inside ? past / stride : -1};
}

HALYARD_INLINE Team world(const Handle &handle) { return {0, 1, handle.ranks, handle.rank}; }

} // namespace halyard::device
