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
// a cell, and so does `options.counter`: the route adds to the cell's `queued` word, and a set
// leaves the sum of `direct` and `queued` at the value. Every wait goes through `Watch`.
#pragma once

#include "proxy.cuh"

namespace halyard::device::detail {

template <u32 Routes, class Call>
HALYARD_INLINE Status with_queue(const Handle &handle, u32 context, [[maybe_unused]] Call call) {
    if constexpr ((Routes & PROXY) != 0)
        if (handle.queued_route == PROXY) return call(ProxyQueue(handle, context));
    const Watch watch = {handle.state, handle.fault, context};
    return watch.fail(Status::NoRoute, HALYARD_DEVICE_CONTEXT, ANY_RANK, 0, context, 0, 0);
}

} // namespace halyard::device::detail
