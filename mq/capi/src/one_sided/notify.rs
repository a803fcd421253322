//! Counters and completions: how C hears that a nonblocking operation has ended.

use std::ffi::c_void;

use halyard::Deadline;
use halyard::one_sided::{Counter, Notify, Pause};
use halyard_ffi::arguments::{Out, Timeout, flag, read_optional, required};
use halyard_ffi::handles::{Handle, Handles};
use halyard_ffi::status::{Result, Status, call, invalid};

use super::context::{ContextHandle, wait_until};
use crate::message::{Message, Messages};

static COUNTERS: Handles<Counter> = Handles::new("counter");

/// `halyard_notify`.
#[repr(C)]
pub struct CNotify {
    size: usize,
    counter: Handle,
    context: *mut c_void,
    report: u32,
    reserved: u32,
}

/// # Safety
/// `notify` is null or valid, and its counter stays open while the result is in use.
#[inline(always)]
pub unsafe fn read_notify(notify: *const CNotify) -> Result<Notify<'static>> {
    // SAFETY: the caller's promise.
    let CNotify { counter, context, report, reserved, .. } =
        unsafe { read_optional(notify, "notify") }?;
    flag(reserved.into(), 0)?;
    let word = context.expose_provenance() as u64;
    let notify = match report {
        0 => Notify::NONE,
        1 => Notify::failure(word),
        2 => Notify::completion(word),
        _ => return Err(invalid(format_args!("unknown report {report}"))),
    };
    // SAFETY: the caller's promise.
    Ok(if counter.is_null() { notify } else { notify.counting(unsafe { COUNTERS.get(counter) }?) })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_counter_open(counter: Out<'_, Handle>) -> Status {
    call(|| {
        required(counter, "counter")?.write(COUNTERS.insert(Counter::default())?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_counter_close(counter: Handle) -> Status {
    call(|| COUNTERS.remove(counter).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_counter_read(
    counter: Handle,
    done: Out<'_, u64>,
    failed: Out<'_, u64>,
) -> Status {
    call(|| {
        // SAFETY: the header's contract.
        let counter = unsafe { COUNTERS.get(counter) }?;
        required(done, "done")?.write(counter.done());
        required(failed, "failed")?.write(counter.failed());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_counter_wait(
    context: ContextHandle,
    counter: Handle,
    count: u64,
    timeout: Timeout,
) -> Status {
    context.call(|context, _| {
        // SAFETY: the header's contract.
        let counter = unsafe { COUNTERS.get(counter) }?;
        wait_until(context, None, timeout, || counter.done() + counter.failed() >= count)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_wait_completion(
    context: ContextHandle,
    timeout: Timeout,
    completion: *mut Message,
) -> Status {
    context.call(|context, _| {
        // SAFETY: the header's contract.
        let place = unsafe { Messages::new(completion) }?;
        let (mut pause, mut deadline) = (Pause::default(), Deadline::from(timeout));
        loop {
            context.progress();
            if let Some(completion) = context.next_completion() {
                return place.report(completion);
            }
            if context.is_idle() || timeout.is_zero() || (pause.once() && deadline.has_passed()) {
                return Err(Status::TimedOut.into());
            }
        }
    })
}
