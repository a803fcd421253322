//! Streams and events.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use halyard_hal::Result;

use crate::sys::{self, CUevent, CUresult, CUstream};
use crate::{Context, check, cu};

/// A stream that does not wait for the default one, and goes before the program's.
#[derive(Debug)]
pub struct Stream {
    context: Context,
    raw: CUstream,
}

// SAFETY: the driver takes a stream's handle from any thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// A new one in `context`.
    pub fn new(context: Context) -> Result<Self> {
        let (_entered, mut raw) = (context.enter()?, null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle. The driver clamps the priority to its highest.
        unsafe { cu!(cuStreamCreateWithPriority(&mut raw, flags, -100)) }?;
        Ok(Self { context, raw })
    }

    /// The driver's handle.
    pub fn raw(&self) -> CUstream {
        self.raw
    }

    /// Starts a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both ranges are valid, and otherwise unused, until it ends.
    pub unsafe fn copy(&self, to: u64, from: u64, length: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cu!(cuMemcpyAsync(to, from, length, self.raw)) }
    }

    /// Copies, and waits for that.
    ///
    /// # Safety
    /// As for [`Stream::copy`].
    pub unsafe fn copy_now(&self, to: u64, from: u64, length: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to, from, length) }?;
        self.synchronize()
    }

    /// Stores a word, once all that is before it on the stream has ended and can be seen.
    ///
    /// # Safety
    /// `address` is an aligned word of device or mapped memory until then.
    pub unsafe fn write_word(&self, address: u64, value: u64) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cu!(cuStreamWriteValue64_v2(self.raw, address, value, 0)) }
    }

    /// Whether all that is on it has ended.
    pub fn is_idle(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is alive.
        ready("cuStreamQuery", unsafe { cu!(raw cuStreamQuery(self.raw)) }?)
    }

    /// Waits for all that is on it.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is alive.
        unsafe { cu!(cuStreamSynchronize(self.raw)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream was ours. The driver lets its work finish, and does not wait.
        _ = self.context.enter().and_then(|_entered| unsafe { cu!(cuStreamDestroy_v2(self.raw)) });
    }
}

fn ready(function: &str, code: CUresult) -> Result<bool> {
    if code == CUresult::CUDA_ERROR_NOT_READY {
        return Ok(false);
    }
    check(function, code).map(|()| true)
}

/// A point in the work of a context.
#[derive(Debug)]
pub(crate) struct Event {
    context: Context,
    raw: CUevent,
}

// SAFETY: the driver takes an event's handle from any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// A new one in `context`. It keeps no time.
    pub fn new(context: Context) -> Result<Self> {
        let (_entered, mut raw) = (context.enter()?, null_mut());
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it writes one handle.
        unsafe { cu!(cuEventCreate(&mut raw, flags)) }?;
        Ok(Self { context, raw })
    }

    /// Whether nothing runs in its context, or waits to. A driver that cannot tell says yes.
    pub fn finds_context_idle(&self) -> bool {
        /// Enough for an idle GPU to answer, even if it must first turn from another process.
        const ANSWER: Duration = Duration::from_micros(300);
        let (start, context) = (Instant::now(), self.context);
        // SAFETY: both are alive.
        let record = |_entered| unsafe { cu!(cuCtxRecordEvent(context.raw(), self.raw)) };
        if context.enter().and_then(record).is_ok() {
            while let Ok(false) = self.is_reached() {
                if start.elapsed() > ANSWER {
                    return false;
                }
            }
        }
        true
    }

    fn is_reached(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is alive.
        ready("cuEventQuery", unsafe { cu!(raw cuEventQuery(self.raw)) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event was ours.
        _ = self.context.enter().and_then(|_entered| unsafe { cu!(cuEventDestroy_v2(self.raw)) });
    }
}
