//! Puts, with a signal or without, and gets.

use std::ffi::c_void;

use halyard::one_sided::{Atomic, Location, Notify};
use halyard_ffi::arguments::{flag, read_sized, span};
use halyard_ffi::handles::Handle;
use halyard_ffi::status::{Result, Status, invalid};

use super::atomics::atomic;
use super::context::ContextHandle;
use super::notify::{CNotify, read_notify};
use super::remote::remote_of;
use crate::endpoint::EndpointHandle;

/// `halyard_signal`.
#[repr(C)]
struct Signal {
    size: usize,
    remote: Handle,
    offset: usize,
    operand: u64,
    operation: u32,
    reserved: u32,
}

/// # Safety
/// `signal` is null or valid, and its remote stays attached while the result is in use.
#[inline(always)]
unsafe fn read_signal(
    signal: *const Signal,
    endpoint: EndpointHandle,
) -> Result<(Location<'static>, Atomic<u64>)> {
    // SAFETY: the caller's promise.
    let Signal { remote, offset, operand, operation, reserved, .. } =
        unsafe { read_sized(signal, "signal") }?;
    flag(reserved.into(), 0)?;
    match atomic(operation, operand, 0)? {
        Atomic::Load | Atomic::CompareSwap { .. } => {
            Err(invalid("a signal's operation must be from HALYARD_ADD to HALYARD_SWAP"))
        }
        // SAFETY: the caller's promise.
        update => Ok((unsafe { remote_of(remote, endpoint) }?.at(offset), update)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_put(
    context: ContextHandle,
    remote: Handle,
    offset: usize,
    source: *const c_void,
    length: usize,
) -> Status {
    // SAFETY: the header's contract.
    context.call_at(remote, offset, |context, to| unsafe {
        context.start_put(to, span(source, length)?, Notify::NONE)?;
        context.flush(to.peer());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_get(
    context: ContextHandle,
    remote: Handle,
    offset: usize,
    into: *mut c_void,
    length: usize,
) -> Status {
    // SAFETY: the header's contract.
    context.call_at(remote, offset, |context, from| unsafe {
        Ok(context.get_raw(from, span(into, length)?)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_put_signal(
    context: ContextHandle,
    remote: Handle,
    offset: usize,
    source: *const c_void,
    length: usize,
    signal: *const Signal,
) -> Status {
    // SAFETY: the header's contract.
    context.call(|context, endpoint| unsafe {
        let to = remote_of(remote, endpoint)?.at(offset);
        let (signal, update) = read_signal(signal, endpoint)?;
        context.start_put_signal(to, span(source, length)?, signal, update, Notify::NONE)?;
        context.flush(to.peer());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_start_put(
    context: ContextHandle,
    remote: Handle,
    offset: usize,
    source: *const c_void,
    length: usize,
    notify: *const CNotify,
) -> Status {
    // SAFETY: the header's contract.
    context.call_at(remote, offset, |context, to| unsafe {
        Ok(context.start_put(to, span(source, length)?, read_notify(notify)?)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_start_get(
    context: ContextHandle,
    remote: Handle,
    offset: usize,
    into: *mut c_void,
    length: usize,
    notify: *const CNotify,
) -> Status {
    // SAFETY: the header's contract.
    context.call_at(remote, offset, |context, from| unsafe {
        Ok(context.start_get(from, span(into, length)?, read_notify(notify)?)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_start_put_signal(
    context: ContextHandle,
    remote: Handle,
    offset: usize,
    source: *const c_void,
    length: usize,
    signal: *const Signal,
    notify: *const CNotify,
) -> Status {
    // SAFETY: the header's contract.
    context.call(|context, endpoint| unsafe {
        let (to, source) = (remote_of(remote, endpoint)?.at(offset), span(source, length)?);
        let (signal, update) = read_signal(signal, endpoint)?;
        Ok(context.start_put_signal(to, source, signal, update, read_notify(notify)?)?)
    })
}
