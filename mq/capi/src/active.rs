//! Active messages, and which endpoints' handlers this thread is inside.

use std::cell::Cell;
use std::ffi::c_void;
use std::{iter, ptr};

use halyard::{Peer, SharedEndpoint};
use halyard_ffi::arguments::{array, required};
use halyard_ffi::status::Status;

use crate::endpoint::EndpointHandle;

/// `halyard_handler`.
type Handler = unsafe extern "C" fn(EndpointHandle, Peer, *const u8, usize, *mut c_void);

/// A running handler. One that waits on another endpoint has that one's handlers run inside it.
struct Frame {
    endpoint: *const SharedEndpoint,
    outer: *const Frame,
}

thread_local!(static INNERMOST: Cell<*const Frame> = const { Cell::new(ptr::null()) });

pub fn is_in_handler_of(endpoint: &SharedEndpoint) -> bool {
    // SAFETY: each frame in the chain is on this thread's stack, above us.
    let at = |frame: *const Frame| unsafe { frame.as_ref() };
    iter::successors(at(INNERMOST.get()), |frame| at(frame.outer))
        .any(|frame| ptr::eq(frame.endpoint, endpoint))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_on_active(
    handle: EndpointHandle,
    number: u32,
    handler: Option<Handler>,
    context: *mut c_void,
) -> Status {
    handle.call(|endpoint| {
        let (handler, context) = (required(handler, "handler")?, context.expose_provenance());
        endpoint.on_active(number, move |endpoint, message| {
            let (payload, context) = (&message.payload, ptr::with_exposed_provenance_mut(context));
            let frame = Frame { endpoint, outer: INNERMOST.get() };
            INNERMOST.set(&raw const frame);
            // SAFETY: the header's contract.
            unsafe { handler(handle, message.source, payload.as_ptr(), payload.len(), context) };
            INNERMOST.set(frame.outer);
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_send_active(
    endpoint: EndpointHandle,
    peer: u32,
    number: u32,
    payload: *const u8,
    length: usize,
) -> Status {
    endpoint.call(|endpoint| {
        // SAFETY: the header's contract.
        let payload = unsafe { array(payload, length) }?;
        Ok(endpoint.send_active(Peer::from_number(peer), number, payload)?)
    })
}
