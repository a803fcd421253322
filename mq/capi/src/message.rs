//! Tags, selectors and descriptions of messages, as C has them.

use std::ffi::c_void;
use std::ptr;

use halyard::{Completed, Envelope, Error, Outcome, Peer, Selector, Tag, one_sided};
use halyard_ffi::arguments::{flag, read_sized, stated_size};
use halyard_ffi::status::{Failure, Result, Status};

/// `HALYARD_ANY_PEER`.
const ANY_PEER: u32 = u32::MAX;

/// A peer, unless it is `HALYARD_ANY_PEER`.
#[inline(always)]
pub fn named_peer(peer: u32) -> Option<Peer> {
    (peer != ANY_PEER).then(|| Peer::from_number(peer))
}

/// `halyard_tag`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CTag {
    low: u64,
    high: u32,
}

impl From<CTag> for Tag {
    #[inline(always)]
    fn from(CTag { low, high }: CTag) -> Self {
        Self::wide(low, high)
    }
}

/// `halyard_selector`.
#[repr(C)]
pub struct CSelector {
    size: usize,
    tag: CTag,
    ignore: CTag,
    source: u32,
    reserved: u32,
}

/// # Safety
/// `selector` is null or valid.
#[inline(always)]
pub unsafe fn read_selector(selector: *const CSelector) -> Result<Selector> {
    // SAFETY: the caller's promise.
    let CSelector { tag, ignore, source, reserved, .. } =
        unsafe { read_sized(selector, "selector") }?;
    flag(reserved.into(), 0)?;
    Ok(Selector::tag(tag).ignoring(ignore).from(named_peer(source)))
}

/// A request or claim as C holds it, where 0 is none. No real one has all its bits set.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ticket(u64);

impl Ticket {
    const NONE: Self = Self(0);

    #[inline(always)]
    pub fn new(bits: u64) -> Self {
        Self(bits.wrapping_add(1))
    }

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0.wrapping_sub(1)
    }
}

/// `halyard_message`.
#[repr(C)]
pub struct Message {
    size: usize,
    tag: CTag,
    length: usize,
    peer: u32,
    status: Status,
    request: Ticket,
    context: *mut c_void,
}

/// The caller's messages, whose size has been checked before anything is taken to fill them.
#[derive(Clone, Copy)]
pub struct Messages {
    first: *mut Message,
    size: usize,
}

impl Messages {
    /// # Safety
    /// `first` is null, or starts as many writable messages as are filled, and has its size set.
    #[inline(always)]
    pub unsafe fn new(first: *mut Message) -> Result<Self> {
        // SAFETY: the caller's promise.
        let size = if first.is_null() { 0 } else { unsafe { stated_size(first, "message") }? };
        Ok(Self { first, size })
    }

    #[inline(always)]
    pub fn describe(self, envelope: Envelope, status: Status) {
        self.fill(0, envelope, status, Ticket::NONE, 0);
    }

    /// Describes a request's result at `index`, and returns how it ended.
    #[inline(always)]
    pub fn complete(self, index: usize, completed: Completed) -> Result<()> {
        let ending = match completed.outcome {
            Outcome::Done => Ok(()),
            other => Err(unusual(other)),
        };
        let request = Ticket::new(completed.request.to_bits());
        self.fill(index, completed.envelope, status_of(&ending), request, completed.context);
        ending
    }

    /// Describes the end of a one-sided operation, and returns how it ended.
    pub fn report(self, completion: one_sided::Completion) -> Result<()> {
        let ending = completion.result.map_err(failed);
        let envelope = Envelope::new(completion.peer, Tag::new(0), 0);
        self.fill(0, envelope, status_of(&ending), Ticket::NONE, completion.context);
        ending
    }

    #[inline(always)]
    fn fill(self, index: usize, envelope: Envelope, status: Status, request: Ticket, context: u64) {
        if self.first.is_null() {
            return;
        }
        let Envelope { peer, tag, length, .. } = envelope;
        let message = Message {
            size: self.size,
            tag: CTag { low: tag.low(), high: tag.high() },
            length,
            peer: if peer.number() == Peer::LIMIT { ANY_PEER } else { peer.number() },
            status,
            request,
            context: ptr::with_exposed_provenance_mut(context as usize),
        };
        // SAFETY: `new`'s caller vouched for the place. A newer header's fields are zeroed.
        unsafe {
            let place = self.first.byte_add(index * self.size);
            place.write_unaligned(message);
            if self.size > size_of::<Message>() {
                place.add(1).cast::<u8>().write_bytes(0, self.size - size_of::<Message>());
            }
        }
    }
}

#[cold]
fn unusual(outcome: Outcome) -> Failure {
    match outcome {
        Outcome::Truncated { .. } => Status::Truncated.into(),
        Outcome::Cancelled => Status::Cancelled.into(),
        Outcome::Failed(error) => failed(error),
        _ => Status::Internal.into(),
    }
}

#[cold]
fn failed(error: Error) -> Failure {
    let mut failure = Failure::from(error);
    // From a wait, that status means that the operation is still pending.
    if failure.status == Status::TimedOut {
        failure.status = Status::Unreachable;
    }
    failure
}

#[inline(always)]
fn status_of(ending: &Result<()>) -> Status {
    ending.as_ref().map_or_else(|failure| failure.status, |()| Status::Ok)
}
