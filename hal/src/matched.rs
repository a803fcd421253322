//! The trait that faces call: tagged sends and receives with MPI's ordering.

use crate::{Buffer, Error, Peer, Result, Selector, Span, Tag};

/// When a send counts as complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendMode {
    /// When its buffer may be reused.
    Standard,
    /// When a receive has matched it as well.
    Synchronous,
}

/// A pending operation, for cancelling. It goes stale, harmlessly, when the operation completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RequestId(pub u64);

/// A message taken out of matching by [`MatchedQueue::claim`], and not yet received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Claim(pub u64);

/// What is known of a message without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The other end: who sent it or, for a send, who gets it. A receive from anyone that never
    /// matched has the number [`Peer::LIMIT`] here.
    pub peer: Peer,
    /// The sender's tag.
    pub tag: Tag,
    /// The length that was sent.
    pub length: usize,
}

impl Envelope {
    /// Describes a message.
    #[inline]
    pub fn new(peer: Peer, tag: Tag, length: usize) -> Self {
        Self { peer, tag, length }
    }
}

/// How an operation ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// The whole message was sent or received.
    Done,
    /// The message was longer than the receive buffer, which holds its first `received` bytes.
    Truncated {
        /// The buffer's length.
        received: usize,
    },
    /// It was cancelled, and no part of the message was or will be received.
    Cancelled,
    /// It failed.
    Failed(Error),
}

/// The end of a send or receive.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The word given when the operation was posted.
    pub context: u64,
    /// The message.
    pub envelope: Envelope,
    /// How it ended.
    pub outcome: Outcome,
}

impl Completion {
    /// Describes the end of an operation.
    #[inline]
    pub fn new(context: u64, envelope: Envelope, outcome: Outcome) -> Self {
        Self { context, envelope, outcome }
    }
}

/// Tagged messaging. Two messages from one sender that fit the same receive match in send order,
/// and two receives that fit the same message match in posting order.
///
/// No method blocks. A call that returns `Err` posted nothing.
pub trait MatchedQueue {
    /// Starts a send, queueing it locally if it cannot leave now.
    ///
    /// `None` means that it is complete already, and no [`Completion`] will follow.
    ///
    /// # Safety
    /// The buffer stays readable and unchanged until the send completes or the queue is dropped.
    unsafe fn send(
        &mut self,
        peer: Peer,
        tag: Tag,
        buffer: Buffer,
        mode: SendMode,
        context: u64,
    ) -> Result<Option<RequestId>>;

    /// Sends a short message now, with no request, or returns `false` if the way is full.
    ///
    /// # Safety
    /// The span is readable during the call.
    unsafe fn inject(&mut self, peer: Peer, tag: Tag, span: Span) -> Result<bool>;

    /// Starts a receive. One [`Completion`] follows, perhaps at once.
    ///
    /// # Safety
    /// The buffer stays writable and otherwise unused until the receive completes or the queue is
    /// dropped.
    unsafe fn receive(
        &mut self,
        selector: Selector,
        buffer: Buffer,
        context: u64,
    ) -> Result<RequestId>;

    /// The message that a receive with this selector would match now.
    fn probe(&mut self, selector: Selector) -> Result<Option<Envelope>>;

    /// Like [`MatchedQueue::probe`], and keeps the message for [`MatchedQueue::receive_claimed`].
    fn claim(&mut self, selector: Selector) -> Result<Option<(Claim, Envelope)>>;

    /// Starts receiving a claimed message. An empty buffer discards it.
    ///
    /// # Safety
    /// As for [`MatchedQueue::receive`].
    unsafe fn receive_claimed(
        &mut self,
        claim: Claim,
        buffer: Buffer,
        context: u64,
    ) -> Result<RequestId>;

    /// Asks to cancel a send or receive. Its one [`Completion`] says whether that came in time.
    fn cancel(&mut self, request: RequestId);

    /// Moves every operation forward, and says whether anything happened.
    fn progress(&mut self) -> bool;

    /// The oldest completion not yet taken.
    fn next_completion(&mut self) -> Option<Completion>;
}
