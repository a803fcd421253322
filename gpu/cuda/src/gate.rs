//! Points at which one of the program's streams stops until the CPU lets it pass.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, PoisonError};

use halyard_hal::Result;

use crate::driver::unsupported;
use crate::sys::{CUresult, CUstream, CUstreamCaptureStatus};
use crate::{Context, Driver, HostMemory, check, cu};

/// Where the two counts are in the pinned memory.
const ARRIVED: usize = 0;
const OPENED: usize = 64;

/// Memory of gates that are gone, by context id. Unpinning it would wait for other gates.
static SPARE: Mutex<Vec<(u64, HostMemory)>> = Mutex::new(Vec::new());

/// The gates of one stream. They are numbered in a row, and opened in that order.
pub struct Gates {
    context: Context,
    context_id: u64,
    stream: CUstream,
    memory: Option<HostMemory>,
}

// SAFETY: the driver takes a stream's handle from any thread.
unsafe impl Send for Gates {}
// SAFETY: as above.
unsafe impl Sync for Gates {}

impl Gates {
    /// For a `CUstream` or `cudaStream_t`. Null is the default stream of the current context.
    ///
    /// # Safety
    /// The stream outlives the result.
    pub unsafe fn new(stream: *mut c_void) -> Result<Self> {
        Driver::get()?;
        let (stream, mut raw): (CUstream, _) = (stream.cast(), std::ptr::null_mut());
        // SAFETY: it writes one handle, of a context that outlives its stream.
        let context =
            unsafe { cu!(cuStreamGetCtx(stream, &mut raw)).map(|()| Context::from_raw(raw)) }?;
        let context_id = context.id()?;
        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        let memory = match spare.iter().position(|(id, _)| *id == context_id) {
            Some(index) => spare.swap_remove(index).1,
            None => HostMemory::new(context, 2 * OPENED)?,
        };
        Ok(Self { context, context_id, stream, memory: Some(memory) })
    }

    /// The stream's.
    pub fn context(&self) -> Context {
        self.context
    }

    fn memory(&self) -> &HostMemory {
        self.memory.as_ref().expect("only the drop takes it")
    }

    fn count(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both offsets are aligned and inside the memory.
        unsafe { AtomicU64::from_ptr(self.memory().address().add(offset).cast()) }
    }

    /// The number of the last gate that was opened. The first to be placed has the next.
    pub fn opened(&self) -> u64 {
        self.count(OPENED).load(Acquire)
    }

    /// Puts a gate at the present end of the stream.
    pub fn place(&self, number: u64) -> Result<()> {
        let _entered = self.context.enter()?;
        let (stream, base) = (self.stream, self.memory().device_address());
        let mut capture = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and the words are pinned for good.
        unsafe {
            cu!(cuStreamIsCapturing(stream, &mut capture))?;
            if capture != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
                return Err(unsupported("a send or receive cannot be captured in a CUDA graph"));
            }
            cu!(cuStreamWriteValue64_v2(stream, base + ARRIVED as u64, number, 0))?;
            cu!(cuStreamWaitValue64_v2(stream, base + OPENED as u64, number, 0))
        }
    }

    /// Whether the stream has come to that gate.
    pub fn has_arrived(&self, number: u64) -> bool {
        self.count(ARRIVED).load(Acquire) >= number
    }

    /// Fails if the context has, since the stream will then never come to a gate.
    pub fn check(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is alive.
        match unsafe { cu!(raw cuStreamQuery(self.stream)) }? {
            CUresult::CUDA_ERROR_NOT_READY => Ok(()),
            code => check("cuStreamQuery", code),
        }
    }

    /// Lets the stream pass that gate, and all before it.
    pub fn open(&self, number: u64) {
        self.count(OPENED).store(number, Release);
    }
}

impl Drop for Gates {
    fn drop(&mut self) {
        // If the stream has yet to announce a gate, that would mislead the next user.
        let settled = self.has_arrived(self.opened());
        match self.memory.take() {
            Some(memory) if settled => {
                SPARE
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .push((self.context_id, memory));
            }
            memory => std::mem::forget(memory),
        }
    }
}
