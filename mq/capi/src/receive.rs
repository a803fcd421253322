//! Receives, blocking and not, and probes.

use std::ffi::c_void;

use halyard::Claim;
use halyard::raw::Buffer;
use halyard_ffi::arguments::{Out, Timeout, required, span, vector};
use halyard_ffi::status::Status;
use libc::iovec;

use crate::endpoint::EndpointHandle;
use crate::message::{CSelector, Message, Messages, Ticket, read_selector};
use crate::requests::{start, store_in};

/// Defines a blocking and a nonblocking receive whose buffer `$buffer` makes from two arguments.
macro_rules! receives {
    ($blocking:ident, $nonblocking:ident, $first:ty, $buffer:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $blocking(
            endpoint: EndpointHandle,
            selector: *const CSelector,
            first: *const $first,
            count: usize,
            timeout: Timeout,
            message: *mut Message,
        ) -> Status {
            // SAFETY: the header's contract.
            endpoint.call(|endpoint| unsafe {
                let (selector, message) = (read_selector(selector)?, Messages::new(message)?);
                let buffer = Buffer::from($buffer(first, count)?);
                let room = buffer.len();
                let envelope = endpoint.receive_raw(selector, buffer, timeout.into())?;
                let fits = envelope.length <= room;
                message.describe(envelope, if fits { Status::Ok } else { Status::Truncated });
                fits.then_some(()).ok_or(Status::Truncated.into())
            })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nonblocking(
            endpoint: EndpointHandle,
            selector: *const CSelector,
            first: *const $first,
            count: usize,
            context: *mut c_void,
            request: Out<'_, Ticket>,
        ) -> Status {
            // SAFETY: the header's contract.
            start(endpoint, context, |endpoint, context| unsafe {
                let (buffer, selector) = ($buffer(first, count)?.into(), read_selector(selector)?);
                Ok(endpoint.start_receive_raw(selector, buffer, context, store_in(request))?)
            })
        }
    };
}

receives!(halyard_receive, halyard_start_receive, c_void, span);
receives!(halyard_receive_vector, halyard_start_receive_vector, iovec, vector);

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_probe(
    endpoint: EndpointHandle,
    selector: *const CSelector,
    timeout: Timeout,
    message: *mut Message,
) -> Status {
    endpoint.call(|endpoint| {
        // SAFETY: the header's contract.
        let (selector, message) = unsafe { (read_selector(selector)?, Messages::new(message)?) };
        message.describe(endpoint.probe(selector, timeout)?.ok_or(Status::TimedOut)?, Status::Ok);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_probe_and_claim(
    endpoint: EndpointHandle,
    selector: *const CSelector,
    timeout: Timeout,
    message: *mut Message,
    claim: Out<'_, Ticket>,
) -> Status {
    endpoint.call(|endpoint| {
        // SAFETY: the header's contract.
        let (selector, message) = unsafe { (read_selector(selector)?, Messages::new(message)?) };
        let place = required(claim, "claim")?;
        let (claim, envelope) = endpoint.claim(selector, timeout)?.ok_or(Status::TimedOut)?;
        place.write(Ticket::new(claim.0));
        message.describe(envelope, Status::Ok);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_start_receive_claimed(
    endpoint: EndpointHandle,
    claim: Ticket,
    buffer: *mut c_void,
    room: usize,
    context: *mut c_void,
    request: Out<'_, Ticket>,
) -> Status {
    start(endpoint, context, |endpoint, context| {
        let (claim, buffer) = (Claim(claim.bits()), span(buffer, room)?.into());
        // SAFETY: the header's contract.
        Ok(unsafe {
            endpoint.start_receive_claimed_raw(claim, buffer, context, store_in(request))
        }?)
    })
}
