//! Sends, blocking and not.

use std::ffi::{c_uint, c_void};

use halyard::Peer;
use halyard::raw::SendMode;
use halyard_ffi::arguments::{Out, flag, span, vector};
use halyard_ffi::status::{Result, Status};
use libc::iovec;

use crate::endpoint::EndpointHandle;
use crate::message::{CTag, Ticket};
use crate::requests::{start, store_in};

/// `HALYARD_SYNCHRONOUS`.
const SYNCHRONOUS: u64 = 1;

#[inline(always)]
fn mode(flags: c_uint) -> Result<SendMode> {
    Ok(if flag(flags.into(), SYNCHRONOUS)? { SendMode::Synchronous } else { SendMode::Standard })
}

/// Defines a blocking and a nonblocking send whose buffer `$buffer` makes from two arguments.
macro_rules! sends {
    ($blocking:ident, $nonblocking:ident, $first:ty, $buffer:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $blocking(
            endpoint: EndpointHandle,
            peer: u32,
            tag: CTag,
            first: *const $first,
            count: usize,
            flags: c_uint,
        ) -> Status {
            // SAFETY: the header's contract.
            endpoint.call(|endpoint| unsafe {
                let (peer, buffer) = (Peer::from_number(peer), $buffer(first, count)?.into());
                Ok(endpoint.send_raw(peer, tag.into(), buffer, mode(flags)?)?)
            })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nonblocking(
            endpoint: EndpointHandle,
            peer: u32,
            tag: CTag,
            first: *const $first,
            count: usize,
            flags: c_uint,
            context: *mut c_void,
            request: Out<'_, Ticket>,
        ) -> Status {
            // SAFETY: the header's contract.
            start(endpoint, context, |endpoint, context| unsafe {
                let (peer, buffer) = (Peer::from_number(peer), $buffer(first, count)?.into());
                let (tag, mode) = (tag.into(), mode(flags)?);
                Ok(endpoint.start_send_raw(peer, tag, buffer, mode, context, store_in(request))?)
            })
        }
    };
}

sends!(halyard_send, halyard_start_send, c_void, span);
sends!(halyard_send_vector, halyard_start_send_vector, iovec, vector);

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_inject(
    endpoint: EndpointHandle,
    peer: u32,
    tag: CTag,
    buffer: *const c_void,
    length: usize,
) -> Status {
    endpoint.call(|endpoint| {
        // SAFETY: the header's contract.
        let sent = unsafe {
            endpoint.inject_raw(Peer::from_number(peer), tag.into(), span(buffer, length)?)
        };
        sent?.then_some(()).ok_or(Status::Busy.into())
    })
}
