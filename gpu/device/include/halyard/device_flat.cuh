// The calls of <halyard/device.cuh> as C functions of numbers and pointers, for other compilers.
//
// This file defines them, so compile it once and link it to the kernels. Each comes for a thread, a
// warp and a block: halyard_put_thread, halyard_put_warp, halyard_put_block. Handles, windows and
// teams are pointers to copies in GPU memory. A call returns a status, such as HALYARD_DEVICE_OK.
// One that fetches returns the value instead, or zero if it fails, which leaves a fault as usual.
#ifndef HALYARD_DEVICE_FLAT_CUH
#define HALYARD_DEVICE_FLAT_CUH

#include "device.cuh"

// A signal is four arguments: one of these, a window, an offset in it, and a value.
// With a null window, the offset is the signal's index.
enum { HALYARD_SIGNAL_NONE, HALYARD_SIGNAL_ADD, HALYARD_SIGNAL_SET };

enum {
    HALYARD_DEVICE_ADD, HALYARD_DEVICE_AND, HALYARD_DEVICE_OR, HALYARD_DEVICE_XOR,
    HALYARD_DEVICE_SWAP, HALYARD_DEVICE_COMPARE_SWAP
};

// `Options` are two arguments: these flags, and a counter or -1.
enum {
    HALYARD_DEVICE_MORE = 1, HALYARD_DEVICE_EXCLUSIVE = 2,
    HALYARD_GIVEN_BLOCK = 1 << 2, HALYARD_GIVEN_GPU = 2 << 2, HALYARD_GIVEN_SYSTEM = 3 << 2,
    HALYARD_REQUIRED_BLOCK = 1 << 4, HALYARD_REQUIRED_GPU = 2 << 4, HALYARD_REQUIRED_SYSTEM = 3 << 4
};

namespace halyard::device::flat {

HALYARD_INLINE Options options_of(u32 flags, int counter) {
    return {Scope(flags >> 2 & 3), Scope(flags >> 4 & 3), bool(flags & HALYARD_DEVICE_MORE), counter,
            bool(flags & HALYARD_DEVICE_EXCLUSIVE)};
}

template <class C>
HALYARD_INLINE Signal signal_of(const C &c, int rank, u32 kind, const Window *window, u64 at, u64 value) {
    if (kind == HALYARD_SIGNAL_NONE) return {};
    const Remote word = window ? c.at(*window, rank, at) : c.signal_at(rank, at >> 32 ? ~0u : at);
    return kind == HALYARD_SIGNAL_SET ? set(word, value) : add(word, value);
}

template <class T, class Call> HALYARD_INLINE T fetched(Call call) {
    T value = 0;
    return call(value), value;
}

#define HALYARD_FLAT_FOR(Group, name, Result, body, ...)                                           \
    extern "C" HALYARD_LINKED Result name(const Handle *handle, u32 context, ##__VA_ARGS__) {      \
        const Context<Group> c(*handle, context);                                                  \
        return static_cast<Result>(body);                                                          \
    }
#ifdef __CUDACC__
#define HALYARD_LINKED __device__
#define HALYARD_FLAT(name, ...)                                                                    \
    HALYARD_FLAT_FOR(Thread, halyard_##name##_thread, __VA_ARGS__)                                 \
    HALYARD_FLAT_FOR(Warp, halyard_##name##_warp, __VA_ARGS__)                                     \
    HALYARD_FLAT_FOR(Block, halyard_##name##_block, __VA_ARGS__)
#else
#define HALYARD_LINKED
#define HALYARD_FLAT(name, ...) HALYARD_FLAT_FOR(Thread, halyard_##name##_thread, __VA_ARGS__)
#endif

// The groups of parameters, and the argument that each makes.
#define REMOTE_ const Window *window, int rank, u64 offset
#define REMOTE c.at(*window, rank, offset)
#define LOCAL_ const Window *local_window, u64 local_offset
#define LOCAL local(*local_window, local_offset)
#define SIGNAL_ u32 signal_kind, const Window *signal_window, u64 signal_at, u64 signal_value
#define SIGNAL signal_of(c, rank, signal_kind, signal_window, signal_at, signal_value)
#define OPTIONS_ u32 flags, int counter
#define OPTIONS options_of(flags, counter)
#define WAIT_ int from, u64 timeout_ns
#define WAIT (Wait{from, timeout_ns})

// Each row is a name, the result, the call, and the parameters after the handle and the context.
HALYARD_FLAT(pointer, char *, REMOTE.pointer(), REMOTE_)
HALYARD_FLAT(is_lost, u32, c.is_lost(rank), int rank)
HALYARD_FLAT(put, u32, c.put(REMOTE, LOCAL, bytes, SIGNAL, OPTIONS),
             REMOTE_, LOCAL_, u64 bytes, SIGNAL_, OPTIONS_)
HALYARD_FLAT(start_put, u32, c.start_put(REMOTE, LOCAL, bytes, SIGNAL, OPTIONS),
             REMOTE_, LOCAL_, u64 bytes, SIGNAL_, OPTIONS_)
HALYARD_FLAT(get, u32, c.get(LOCAL, REMOTE, bytes, OPTIONS), LOCAL_, REMOTE_, u64 bytes, OPTIONS_)
HALYARD_FLAT(start_get, u32, c.start_get(LOCAL, REMOTE, bytes, OPTIONS), LOCAL_, REMOTE_, u64 bytes, OPTIONS_)

#define HALYARD_FLAT_VALUES(bits, T)                                                               \
    HALYARD_FLAT(put_value##bits, u32, c.put_value(REMOTE, value, SIGNAL, OPTIONS),                \
                 REMOTE_, T value, SIGNAL_, OPTIONS_)                                              \
    HALYARD_FLAT(get_value##bits, T, fetched<T>([&](T &found) { c.get_value(REMOTE, found); }), REMOTE_)
#define HALYARD_FLAT_ATOMICS(bits, T)                                                              \
    HALYARD_FLAT(atomic##bits, u32, c.atomic(Atomic(operation), REMOTE, value, expected, OPTIONS), \
                 u32 operation, REMOTE_, T value, T expected, OPTIONS_)                            \
    HALYARD_FLAT(start_fetch_atomic##bits, u32,                                                    \
                 c.start_fetch_atomic(LOCAL, Atomic(operation), REMOTE, value, expected, OPTIONS), \
                 LOCAL_, u32 operation, REMOTE_, T value, T expected, OPTIONS_)                    \
    HALYARD_FLAT(fetch_atomic##bits, T,                                                            \
                 fetched<T>([&](T &found) { c.fetch_atomic(found, Atomic(operation), REMOTE, value, expected); }), \
                 u32 operation, REMOTE_, T value, T expected)
HALYARD_FLAT_VALUES(8, unsigned char)
HALYARD_FLAT_VALUES(16, unsigned short)
HALYARD_FLAT_VALUES(32, u32)
HALYARD_FLAT_VALUES(64, u64)
HALYARD_FLAT_ATOMICS(32, u32)
HALYARD_FLAT_ATOMICS(64, u64)

HALYARD_FLAT(signal, u32, c.signal(SIGNAL, OPTIONS), int rank, SIGNAL_, OPTIONS_)
HALYARD_FLAT(read_signal, u64, fetched<u64>([&](u64 &found) { c.read_signal(index, found); }), u32 index)
HALYARD_FLAT(wait_signal, u32, c.wait_signal(index, expected, WAIT), u32 index, u64 expected, WAIT_)
HALYARD_FLAT(wait_next, u32, c.wait_next(index, count, WAIT), u32 index, u64 count, WAIT_)
HALYARD_FLAT(reset_signal, u32, c.reset_signal(index), u32 index)
HALYARD_FLAT(read_signal_at, u64, fetched<u64>([&](u64 &found) { c.read_signal(LOCAL, found); }), LOCAL_)
HALYARD_FLAT(wait_signal_at, u32, c.wait_signal(LOCAL, expected, WAIT), LOCAL_, u64 expected, WAIT_)
HALYARD_FLAT(reset_signal_at, u32, c.reset_signal(LOCAL), LOCAL_)
HALYARD_FLAT(read_counter, u64, fetched<u64>([&](u64 &found) { c.read_counter(index, found); }), u32 index)
HALYARD_FLAT(wait_counter, u32, c.wait_counter(index, expected, WAIT), u32 index, u64 expected, WAIT_)
HALYARD_FLAT(reset_counter, u32, c.reset_counter(index), u32 index)
HALYARD_FLAT(fence, u32, c.fence())
HALYARD_FLAT(flush, u32, c.flush())
HALYARD_FLAT(quiet, u32, c.quiet())
HALYARD_FLAT(quiet_all, u32, c.quiet_all())
// A null team is the world.
HALYARD_FLAT(barrier, u32, c.barrier(team ? *team : world(*handle), timeout_ns), const Team *team, u64 timeout_ns)

#undef REMOTE_
#undef REMOTE
#undef LOCAL_
#undef LOCAL
#undef SIGNAL_
#undef SIGNAL
#undef OPTIONS_
#undef OPTIONS
#undef WAIT_
#undef WAIT
#undef HALYARD_FLAT_ATOMICS
#undef HALYARD_FLAT_VALUES
#undef HALYARD_FLAT_FOR
#undef HALYARD_LINKED
#undef HALYARD_FLAT

} // namespace halyard::device::flat

#endif
