//! The record through which the C half hears how a send, receive or probe ended.
//!
//! Invariant: the engine's lock is not held when an operation ends, since Open MPI's completion
//! callbacks post new ones.

use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};

use halyard::raw::Completion;
use halyard::{Envelope, Error, Outcome};

use crate::label::split;
use crate::process::report;

unsafe extern "C" {
    fn request_ended(operation: *mut Operation);
}

#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Ending {
    Pending,
    Done,
    Truncated,
    Cancelled,
    Failed,
}

#[repr(C)]
pub struct Operation {
    /// The engine's request. Touched only under the engine's lock.
    id: u64,
    length: usize,
    tag_and_rank: [i32; 2],
    ending: AtomicU8,
    in_request: bool,
}

/// An [`Operation`] that stays valid until it ends.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pending(*mut Operation);

impl Pending {
    #[inline(always)]
    pub fn context(self) -> u64 {
        self.0.expose_provenance() as u64
    }

    /// # Safety
    /// The operation is still there, and the engine's lock is held.
    #[inline(always)]
    pub unsafe fn id<'a>(self) -> &'a mut u64 {
        // SAFETY: the caller's promise.
        unsafe { &mut (*self.0).id }
    }

    /// # Safety
    /// The caller owns the operation, which so outlives its end.
    #[inline(always)]
    pub unsafe fn has_ended(self) -> bool {
        // SAFETY: the caller's promise.
        unsafe { (*self.0).ending.load(Acquire) != Ending::Pending as u8 }
    }

    /// # Safety
    /// The operation has not ended.
    #[inline(always)]
    pub unsafe fn describe(self, envelope: &Envelope) {
        // SAFETY: the caller's promise.
        unsafe {
            (*self.0).length = envelope.length;
            (*self.0).tag_and_rank = split(envelope.tag);
        }
    }

    /// # Safety
    /// The operation has not ended.
    #[cold]
    pub unsafe fn fail(self, error: Error) {
        report(&error);
        // SAFETY: the caller's promise.
        unsafe { self.end(Ending::Failed) }
    }

    /// # Safety
    /// The operation has not ended.
    #[inline(always)]
    pub unsafe fn end(self, ending: Ending) {
        // SAFETY: the caller's promise. A blocking call's record may go at once after the store.
        unsafe {
            let in_request = (*self.0).in_request;
            (*self.0).ending.store(ending as u8, Release);
            if in_request {
                request_ended(self.0);
            }
        }
    }
}

/// An operation that the engine has completed, and whose owner does not know yet.
pub struct Ended(Pending, Ending);

impl Ended {
    /// # Safety
    /// The completion's context came from [`Pending::context`], and is recorded once.
    #[inline(always)]
    pub unsafe fn record(completion: &Completion) -> Self {
        let pending = Pending(ptr::with_exposed_provenance_mut(completion.context as usize));
        // SAFETY: the caller's promise.
        unsafe {
            pending.describe(&completion.envelope);
            match &completion.outcome {
                Outcome::Done => Self(pending, Ending::Done),
                other => Self(pending, unusual(other, &mut (*pending.0).length)),
            }
        }
    }

    /// Call it after unlocking the engine.
    #[inline(always)]
    pub fn announce(self) {
        // SAFETY: `record` was told that nobody else ends it.
        unsafe { self.0.end(self.1) }
    }
}

#[cold]
fn unusual(outcome: &Outcome, length: &mut usize) -> Ending {
    *length = 0;
    match outcome {
        Outcome::Truncated { received } => {
            *length = *received;
            Ending::Truncated
        }
        Outcome::Cancelled => Ending::Cancelled,
        Outcome::Failed(error) => {
            report(error);
            Ending::Failed
        }
        _ => Ending::Failed,
    }
}
