// The queued routes. A communicator has at most one, for all that is not direct.
//
// A queue is a class made from a handle and a context's index for the span of one call. A single
// thread calls it, with arguments that `Context` has checked, and each member returns a `Status`:
//
//   store(to, bits, bytes, signal, options)   1, 2, 4 or 8 aligned bytes, in one piece
//   put(to, from, bytes, signal, options)     any length, none too
//   get(into, from, bytes, options)
//   atomic(operation, word, bytes, value, expected, result, options)      `result` may be null
//   signal(signal, options)
//   await_source(), await_effect(rank)        for the operation just made through this object
//   fence(), flush(), quiet()                 for all that the context has been given
//
// A signal takes effect after all that the context has put to its rank. One that is indexed names
// a cell, and so does `options.counter`: only a GPU adds to the cell's `direct` word, and a set
// leaves the sum of `direct` and `queued` at the value. Every wait goes through `Watch`.
#pragma once

#include "mlx5.cuh"
#include "proxy.cuh"

namespace halyard::device::detail {

// A kernel that leaves out the proxy is made for a NIC, and gets the fastest code for one.
template <u32 Routes> using Mlx5Queue = mlx5::Queue<(Routes & PROXY) == 0>;

template <u32 Routes, class Call>
HALYARD_INLINE Status with_queue(const Handle &handle, u32 context, [[maybe_unused]] Call call) {
    if constexpr ((Routes & PROXY) != 0)
        if (handle.queued_route == PROXY) return call(ProxyQueue(handle, context));
    if constexpr ((Routes & MLX5) != 0)
        if (handle.queued_route == MLX5) return call(Mlx5Queue<Routes>(handle, context));
    const Watch watch = {handle.state, handle.fault, context};
    return watch.fail(Status::NoRoute, HALYARD_DEVICE_CONTEXT, ANY_RANK, 0, context, 0, 0);
}

// It follows each look at a word that others write, and makes what they wrote before it visible.
template <u32 Routes> HALYARD_INLINE Status acquire_arrivals(const Handle &handle, u32 context) {
    if constexpr ((Routes & MLX5) != 0)
        if (handle.queued_route == MLX5) return Mlx5Queue<Routes>(handle, context).acquire();
    return Status::Ok;
}

// It comes before each look at a counter, and brings that up to date.
template <u32 Routes> HALYARD_INLINE Status collect_counter(const Handle &handle, u32 context, u32 counter) {
    if constexpr ((Routes & MLX5) != 0)
        if (handle.queued_route == MLX5) return Mlx5Queue<Routes>(handle, context).collect(counter);
    return Status::Ok;
}

} // namespace halyard::device::detail
