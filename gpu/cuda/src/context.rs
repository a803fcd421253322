//! Contexts, and making one current for a while.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use halyard_hal::Result;

use crate::sys::CUcontext;
use crate::{Driver, Gpu, cu};

/// A context that someone else keeps alive: the program, or for a primary one, this crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context(CUcontext);

// SAFETY: the driver takes a context's handle from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Restores the thread's context when dropped.
#[must_use]
pub struct Entered {
    pushed: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl Context {
    /// The context that the CUDA runtime uses on `gpu`. It is made if need be, and never released.
    pub fn primary(gpu: &Gpu) -> Result<Self> {
        static RETAINED: Mutex<Vec<(i32, Context)>> = Mutex::new(Vec::new());
        let mut retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, context)) = retained.iter().find(|(ordinal, _)| *ordinal == gpu.ordinal) {
            return Ok(context);
        }
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut raw, gpu.ordinal)) }?;
        retained.push((gpu.ordinal, Self(raw)));
        Ok(Self(raw))
    }

    /// The calling thread's, if it has one.
    pub fn current() -> Result<Option<Self>> {
        Driver::get()?;
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        unsafe { cu!(cuCtxGetCurrent(&mut raw)) }?;
        Ok((!raw.is_null()).then_some(Self(raw)))
    }

    /// Wraps the driver's handle.
    ///
    /// # Safety
    /// The context outlives every use of the result, and of what is made in it.
    pub unsafe fn from_raw(raw: CUcontext) -> Self {
        Self(raw)
    }

    /// The driver's handle.
    pub fn raw(self) -> CUcontext {
        self.0
    }

    /// A number that no other context of this process has had. Handles are used again.
    pub fn id(self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: it writes one integer.
        unsafe { cu!(cuCtxGetId(self.0, &mut id)) }.map(|()| id)
    }

    /// The GPU that it is on.
    pub fn gpu(self) -> Result<&'static Gpu> {
        let (_entered, mut ordinal) = (self.enter()?, 0);
        // SAFETY: it writes one integer.
        unsafe { cu!(cuCtxGetDevice(&mut ordinal)) }?;
        Gpu::get(ordinal)
    }

    /// Makes it current on this thread until the result is dropped.
    pub fn enter(self) -> Result<Entered> {
        let pushed = Self::current()? != Some(self);
        if pushed {
            // SAFETY: the context is alive.
            unsafe { cu!(cuCtxPushCurrent_v2(self.0)) }?;
        }
        Ok(Entered { pushed, on_this_thread: PhantomData })
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: it writes one handle.
            _ = unsafe { cu!(cuCtxPopCurrent_v2(&mut null_mut())) };
        }
    }
}
