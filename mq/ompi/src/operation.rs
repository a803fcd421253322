//! The record through which the C half hears how a send, receive or probe ended.
//!
//! Invariant: the engine's lock is not held when a completion callback of Open MPI's runs, since
//! those post new operations.

use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};

use halyard::raw::Completion;
use halyard::{Envelope, Error, Outcome};

use crate::label::split;
use crate::process::report;

unsafe extern "C" {
    fn request_ended(operation: *mut Operation);
    fn request_end_quietly(operation: *mut Operation, tag: i32, rank: i32, length: usize) -> bool;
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
    /// This and the next are the C half's own.
    _encumbered: bool,
    _holders: i32,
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

    /// Ends it well if that is safe under the engine's lock, and says whether it did.
    ///
    /// # Safety
    /// The operation has not ended.
    #[inline(always)]
    pub unsafe fn end_quietly(self, envelope: &Envelope) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            if (*self.0).in_request {
                let [tag, rank] = split(envelope.tag);
                return request_end_quietly(self.0, tag, rank, envelope.length);
            }
            self.describe(envelope);
            (*self.0).ending.store(Ending::Done as u8, Release);
            true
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
    /// `None` if its owner knows already.
    ///
    /// # Safety
    /// The completion's context came from [`Pending::context`], and is recorded once.
    #[inline(always)]
    pub unsafe fn record(completion: &Completion) -> Option<Self> {
        let pending = Pending(ptr::with_exposed_provenance_mut(completion.context as usize));
        // SAFETY: the caller's promise.
        unsafe {
            let done = matches!(completion.outcome, Outcome::Done);
            if done && pending.end_quietly(&completion.envelope) {
                return None;
            }
            pending.describe(&completion.envelope);
            Some(Self(pending, ending_of(&completion.outcome, &mut (*pending.0).length)))
        }
    }

    /// Call it after unlocking the engine.
    #[inline(always)]
    pub fn announce(self) {
        // SAFETY: `record` was told that nobody else ends it.
        unsafe { self.0.end(self.1) }
    }
}

/// Cuts `length` down to what was received.
fn ending_of(outcome: &Outcome, length: &mut usize) -> Ending {
    let (ending, received) = match outcome {
        Outcome::Done => return Ending::Done,
        Outcome::Truncated { received } => (Ending::Truncated, *received),
        Outcome::Cancelled => (Ending::Cancelled, 0),
        Outcome::Failed(error) => {
            report(error);
            (Ending::Failed, 0)
        }
        _ => (Ending::Failed, 0),
    };
    *length = received;
    ending
}
