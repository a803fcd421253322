//! The sticky error: kernels write it to host memory, so the host sees it without waiting for them.

use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use halyard::{ErrorKind, Result};
use halyard_cuda::HostMemory;
use halyard_device::Status;

use crate::kernels::Processor;
use crate::layout::Operation;

const TIMED_OUT: u32 = Status::TimedOut as u32;
const PEER_LOST: u32 = Status::PeerLost as u32;
/// As in `kernels/call.cuh`.
const OUT_OF_STEP: u32 = 16;
const BAD_ID: u32 = 17;
const NOT_DISPATCHED: u32 = 18;

/// What first went wrong in a buffer's kernels. It displays as a sentence.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Fault {
    cause: u32,
    operation: Operation,
    rank: u32,
    token: u32,
    id: i64,
}

impl Fault {
    /// The rank that did not answer as it should and is now masked, unless the fault is in the ids.
    pub fn rank(&self) -> Option<usize> {
        (self.cause < BAD_ID).then_some(self.rank as usize)
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        match self.cause {
            TIMED_OUT => ErrorKind::TimedOut,
            PEER_LOST => ErrorKind::PeerLost,
            OUT_OF_STEP => ErrorKind::Protocol,
            BAD_ID | NOT_DISPATCHED => ErrorKind::Invalid,
            _ => ErrorKind::System,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cause, operation, rank, token, id } = *self;
        f.write_str(match operation {
            Operation::Dispatch => "in a dispatch, ",
            Operation::Combine => "in a combine, ",
            Operation::Begin => "as the ranks met, ",
        })?;
        match cause {
            BAD_ID => write!(f, "token {token} has the id {id}, which is neither an expert nor -1"),
            NOT_DISPATCHED => write!(
                f,
                "rank {rank} has no output of expert {id} for token {token}; pass the ids and the \
                 routing of one dispatch"
            ),
            TIMED_OUT => write!(f, "rank {rank} did not answer in time, and is now masked"),
            PEER_LOST => write!(f, "rank {rank} had died or closed, and is now masked"),
            OUT_OF_STEP => write!(
                f,
                "rank {rank} was at another call, shape or format, and is now masked until a reset"
            ),
            _ => write!(f, "the route to rank {rank} failed, and it is now masked"),
        }
    }
}

/// Where kernels leave a [`Fault`].
pub struct Record {
    fault: NonNull<Fault>,
    /// With no GPU, the fault is on the heap.
    pinned: Option<HostMemory>,
}

// SAFETY: it owns the memory, and every access goes by the atomic cause.
unsafe impl Send for Record {}
// SAFETY: as above.
unsafe impl Sync for Record {}

impl Record {
    pub fn new(processor: Processor) -> Result<Self> {
        let pin =
            processor.module.map(|module| HostMemory::new(module.context, size_of::<Fault>()));
        let pinned = pin.transpose()?;
        let fault = pinned.as_ref().and_then(|memory| NonNull::new(memory.address().cast()));
        let blank = Fault { cause: 0, operation: Operation::Begin, rank: 0, token: 0, id: 0 };
        Ok(Self { fault: fault.unwrap_or_else(|| Box::leak(Box::new(blank)).into()), pinned })
    }

    /// For kernels.
    pub fn address(&self) -> u64 {
        self.pinned.as_ref().map_or(self.fault.as_ptr() as u64, |memory| memory.device_address())
    }

    pub fn read(&self) -> Option<Fault> {
        // SAFETY: a kernel writes the cause last, and then leaves the record alone until `clear`.
        (self.cause().load(Acquire) != 0).then(|| unsafe { self.fault.read_volatile() })
    }

    pub fn clear(&mut self) {
        self.cause().store(0, Release);
    }

    fn cause(&self) -> &AtomicU32 {
        // SAFETY: the fault starts with its cause, and lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.fault.as_ptr().cast()) }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if self.pinned.is_none() {
            // SAFETY: `new` leaked it.
            drop(unsafe { Box::from_raw(self.fault.as_ptr()) });
        }
    }
}
