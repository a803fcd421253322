//! Contexts, and the calls that order operations or wait for memory to change.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use halyard::Peer;
use halyard::one_sided::{Context, Location};
use halyard_ffi::arguments::{Out, Timeout, required};
use halyard_ffi::handles::{Handle, Handles};
use halyard_ffi::status::{Result, Status, call, invalid};

use super::remote::remote_of;
use crate::endpoint::EndpointHandle;
use crate::message::named_peer;

static CONTEXTS: Handles<(UnsafeCell<Context>, EndpointHandle)> = Handles::new("context");

/// The context that a caller passes.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ContextHandle(Handle);

impl ContextHandle {
    /// Runs the body of an exported function on the context, and tells it the context's endpoint.
    #[inline(always)]
    pub fn call(self, body: impl FnOnce(&mut Context, EndpointHandle) -> Result<()>) -> Status {
        // SAFETY: only C makes these handles. The header gives a context to one thread at a time,
        // and no call on one runs code of the caller's.
        call(|| unsafe {
            let (context, endpoint) = CONTEXTS.get(self.0)?;
            body(&mut *context.get(), *endpoint)
        })
    }

    /// Like [`call`](Self::call), for an operation at `offset` in `remote`.
    #[inline(always)]
    pub fn call_at(
        self,
        remote: Handle,
        offset: usize,
        body: impl FnOnce(&mut Context, Location<'_>) -> Result<()>,
    ) -> Status {
        self.call(|context, endpoint| {
            // SAFETY: the header forbids detaching a remote that another thread's call names.
            body(context, unsafe { remote_of(remote, endpoint) }?.at(offset))
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn halyard_context_open(handle: EndpointHandle, context: Out<'_, Handle>) -> Status {
    handle.call(|endpoint| {
        let context = required(context, "context")?;
        context.write(CONTEXTS.insert((endpoint.domain().context().into(), handle))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_context_close(context: ContextHandle) -> Status {
    call(|| Ok(CONTEXTS.remove(context.0)?.0.get_mut().quiet()?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_fence(context: ContextHandle) -> Status {
    context.call(|context, _| {
        context.fence();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_quiet(context: ContextHandle, peer: u32) -> Status {
    context.call(|context, _| match named_peer(peer) {
        Some(peer) => Ok(context.quiet_peer(peer)?),
        None => Ok(context.quiet()?),
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_context_flush(context: ContextHandle, peer: u32) -> Status {
    context.call(|context, _| {
        let peer: Peer = named_peer(peer).ok_or_else(|| invalid("a flush names one peer"))?;
        context.flush(peer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_context_progress(context: ContextHandle) -> Status {
    context.call(|context, _| {
        context.progress();
        context.is_idle().then_some(()).ok_or(Status::Busy.into())
    })
}

/// [`Context::wait_until`], which with a timeout of 0 makes progress once and does not pause.
#[inline(always)]
pub fn wait_until(
    context: &mut Context,
    writer: Option<Peer>,
    timeout: Timeout,
    ready: impl Fn() -> bool,
) -> Result<()> {
    if timeout.is_zero() {
        context.progress();
        if !ready() {
            return Err(Status::TimedOut.into());
        }
    }
    Ok(context.wait_until(writer, timeout, ready)?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_wait_until(
    context: ContextHandle,
    word: *const AtomicU64,
    comparison: u32,
    value: u64,
    writer: u32,
    timeout: Timeout,
) -> Status {
    context.call(|context, _| {
        if !word.is_aligned() {
            return Err(invalid(format_args!("the word at {word:p} is not aligned to 8 bytes")));
        }
        // SAFETY: the header's contract.
        let word = required(unsafe { word.as_ref() }, "word")?;
        // By `halyard_comparison`.
        let tests = [u64::eq, u64::ne, u64::ge, u64::le];
        let holds = tests.get(comparison as usize);
        let holds =
            holds.ok_or_else(|| invalid(format_args!("unknown comparison {comparison}")))?;
        wait_until(context, named_peer(writer), timeout, || holds(&word.load(Relaxed), &value))
    })
}
