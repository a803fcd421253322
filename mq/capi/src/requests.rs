//! Starting nonblocking operations, and taking their results.

use std::ffi::c_void;
use std::iter;

use halyard::{Request, SharedEndpoint};
use halyard_ffi::arguments::{Out, Timeout, required};
use halyard_ffi::status::{Result, Status, invalid};

use crate::endpoint::EndpointHandle;
use crate::message::{Message, Messages, Ticket};

/// Gives a request to a caller that wants it. It runs under the endpoint's lock: the thread that
/// takes the result may free that place.
#[inline(always)]
pub fn store_in(place: Out<'_, Ticket>) -> impl FnOnce(Request) {
    |request| _ = place.map(|place| place.write(Ticket::new(request.to_bits())))
}

/// Starts an operation by `post`, which is given the context as a word.
#[inline(always)]
pub fn start(
    endpoint: EndpointHandle,
    context: *mut c_void,
    post: impl FnOnce(&SharedEndpoint, u64) -> Result<Request>,
) -> Status {
    endpoint.call(|endpoint| post(endpoint, context.expose_provenance() as u64).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_wait(
    endpoint: EndpointHandle,
    request: Ticket,
    timeout: Timeout,
    result: *mut Message,
) -> Status {
    endpoint.call(|endpoint| {
        // SAFETY: the header's contract.
        let result = unsafe { Messages::new(result) }?;
        let request = Request::from_bits(request.bits());
        let completed = match timeout.is_zero() {
            true => endpoint.test(request)?.ok_or(Status::TimedOut)?,
            false => endpoint.wait(request, timeout)?,
        };
        result.complete(0, completed)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_wait_any(
    endpoint: EndpointHandle,
    timeout: Timeout,
    results: *mut Message,
    room: usize,
    count: Out<'_, usize>,
) -> Status {
    endpoint.call(|endpoint| {
        let count = required(count, "count")?.write(0);
        if results.is_null() || room == 0 {
            return Err(invalid("there is no room for a result"));
        }
        // SAFETY: the header's contract, and no more than `room` are filled.
        let results = unsafe { Messages::new(results) }?;
        let first = endpoint.wait_next(timeout).ok_or(Status::TimedOut)?;
        for completed in iter::once(first).chain(iter::from_fn(|| endpoint.take_next())).take(room)
        {
            if let Err(failure) = results.complete(*count, completed) {
                failure.record();
            }
            *count += 1;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_cancel(endpoint: EndpointHandle, request: Ticket) -> Status {
    endpoint.call(|endpoint| {
        let known = endpoint.cancel(Request::from_bits(request.bits()));
        known.then_some(()).ok_or_else(|| invalid("the request is null, or its result was taken"))
    })
}
