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

    /// Ends the operation that `completion` is for.
    ///
    /// # Safety
    /// The completion's context came from [`Pending::context`].
    #[inline(always)]
    pub unsafe fn complete(completion: Completion) {
        let this = Self(ptr::with_exposed_provenance_mut(completion.context as usize));
        let mut envelope = completion.envelope;
        let ending = match completion.outcome {
            Outcome::Done => Ending::Done,
            other => unusual(other, &mut envelope.length),
        };
        // SAFETY: the engine completes each operation once.
        unsafe { this.end_with(envelope, ending) }
    }

    /// # Safety
    /// The operation has not ended.
    #[inline(always)]
    pub unsafe fn end_with(self, envelope: Envelope, ending: Ending) {
        // SAFETY: the caller's promise.
        unsafe {
            (*self.0).length = envelope.length;
            (*self.0).tag_and_rank = split(envelope.tag);
            self.end(ending);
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

#[cold]
fn unusual(outcome: Outcome, length: &mut usize) -> Ending {
    *length = 0;
    match outcome {
        Outcome::Truncated { received } => {
            *length = received;
            Ending::Truncated
        }
        Outcome::Cancelled => Ending::Cancelled,
        Outcome::Failed(error) => {
            report(&error);
            Ending::Failed
        }
        _ => Ending::Failed,
    }
}
