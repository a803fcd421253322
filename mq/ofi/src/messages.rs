//! Sends and receives, tagged or not, in the engine's terms.
//!
//! The engine's tag holds libfabric's in its low 64 bits and the completion data in its high 32.
//! Its space says whether the message is untagged, and whether it has data.

use std::mem::MaybeUninit;

use halyard::raw::{Buffer, Engine, MatchedQueue, Packer, Payload, RequestId, SendMode, Span};
use halyard::{Claim, Envelope, Outcome, Peer, Selector, Tag};
use libc::iovec;

use crate::abi::*;
use crate::boundary::*;
use crate::endpoint::Endpoint;
use crate::entries::{Entry, Failure};
use crate::info::MAX_INJECT;
use crate::state::State;

const LEVELS: u64 = FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
/// The flags that an endpoint may have as its defaults.
pub const TRANSMIT_DEFAULTS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;
pub const RECEIVE_DEFAULTS: u64 = FI_COMPLETION | FI_MULTI_RECV;

const UNTAGGED: u8 = 1;
const HAS_DATA: u8 = 2;

/// A send or receive that the engine has yet to complete.
pub struct Pending {
    context: Context,
    flags: u64,
    request: RequestId,
}

/// What sets a message apart from others, and its completion data.
#[derive(Clone, Copy)]
pub struct Label {
    /// `None` for an untagged message.
    tag: Option<u64>,
    data: Option<u64>,
}

impl Label {
    pub const UNTAGGED: Self = Self { tag: None, data: None };

    #[inline(always)]
    pub fn tagged(tag: u64) -> Self {
        Self { tag: Some(tag), data: None }
    }

    #[inline(always)]
    pub fn with_data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    #[inline(always)]
    fn kind(self) -> u64 {
        if self.tag.is_some() { FI_TAGGED } else { FI_MSG }
    }

    #[inline(always)]
    fn encode(self) -> Tag {
        let space = self.tag.map_or(UNTAGGED, |_| 0) | self.data.map_or(0, |_| HAS_DATA);
        Tag::wide(self.tag.unwrap_or(0), self.data.unwrap_or(0) as u32).in_space(space)
    }

    /// Selects messages with this label, whatever their data and their tag's bits in `ignore`.
    #[inline(always)]
    pub fn selector(self, ignore: u64) -> Selector {
        Selector::tag(self.encode()).ignoring(Tag::wide(ignore, u32::MAX).in_space(HAS_DATA))
    }
}

/// A tag as `halyard inspect` shows it.
pub fn describe_tag(tag: Tag, ignore: Tag) -> String {
    match (tag.space() & UNTAGGED, ignore.low()) {
        (UNTAGGED, _) => "untagged".into(),
        (_, 0) => format!("tag {:#x}", tag.low()),
        (_, ignore) => format!("tag {:#x} ignoring {ignore:#x}", tag.low()),
    }
}

/// The pieces as one buffer.
///
/// # Safety
/// As for [`spans`], and the pieces' memory is valid for as long as the buffer is used.
#[inline(always)]
pub unsafe fn gather(
    first: *const iovec,
    descriptors: *const Descriptor,
    count: usize,
) -> Result<Buffer> {
    // SAFETY: the caller's promise.
    unsafe {
        let spans = spans(first, descriptors, count)?;
        Ok(match spans.clone().next() {
            Some(only) if count == 1 => only.into(),
            _ => Buffer::vector(&spans.collect::<Vec<_>>()),
        })
    }
}

impl Endpoint {
    /// Starts a send, with the flags `given` or else the endpoint's.
    ///
    /// # Safety
    /// The buffer is readable until the send completes, or during the call under `FI_INJECT`.
    #[inline(always)]
    pub unsafe fn send(
        &self,
        buffer: Buffer,
        to: u64,
        label: Label,
        context: Context,
        given: Option<u64>,
    ) -> Result {
        let state = &mut *self.enter();
        let (peer, flags) = (state.addresses.peer(to)?, state.transmit.flags(given));
        // MPICH makes `FI_DELIVERY_COMPLETE` the default for the sake of its writes. Its sends would
        // deadlock if they waited for a receive, so only a flag on the call itself does that.
        let mode = match given.unwrap_or(0) & (FI_MATCH_COMPLETE | FI_DELIVERY_COMPLETE) {
            0 => SendMode::Standard,
            _ => SendMode::Synchronous,
        };
        let buffer = if flags & FI_INJECT == 0 {
            buffer
        } else {
            // SAFETY: the caller's promise.
            unsafe { copy_of(&mut state.engine, buffer) }?
        };
        let flags = FI_SEND | label.kind() | flags & FI_COMPLETION;
        let word = state.next_word();
        // SAFETY: the caller's promise.
        match unsafe { state.engine.send(peer, label.encode(), buffer, mode, word) }? {
            Some(request) => state.track(request, context, flags),
            None => state.succeed(Entry::new(context, flags)),
        }
        Ok(())
    }

    /// [`Endpoint::send`] for the calls that take flags, one of which says whether `data` counts.
    ///
    /// # Safety
    /// As for [`Endpoint::send`].
    pub unsafe fn send_with(
        &self,
        buffer: Buffer,
        to: u64,
        label: Label,
        data: u64,
        context: Context,
        flags: u64,
    ) -> Result {
        allow(flags, TRANSMIT_DEFAULTS | FI_MATCH_COMPLETE | FI_REMOTE_CQ_DATA | FI_MORE)?;
        let label = if flags & FI_REMOTE_CQ_DATA == 0 { label } else { label.with_data(data) };
        // SAFETY: the caller's promise.
        unsafe { self.send(buffer, to, label, context, Some(flags)) }
    }

    /// # Safety
    /// The span is readable during the call.
    #[inline(always)]
    pub unsafe fn inject(&self, span: Span, to: u64, label: Label) -> Result {
        require(span.len() <= MAX_INJECT, FI_EMSGSIZE)?;
        let mut state = self.enter();
        let peer = state.addresses.peer(to)?;
        // SAFETY: the caller's promise.
        if unsafe { state.engine.inject(peer, label.encode(), span) }? {
            state.count(FI_SEND, true);
            return Ok(());
        }
        drop(state);
        self.make_way()
    }

    /// Some callers try again at once, and read no queue in between.
    #[cold]
    fn make_way(&self) -> Result {
        self.core.poll(|_| None::<()>);
        Err(Errno(FI_EAGAIN))
    }
}

impl State {
    /// Narrows `selector` to the sender at `address`, if the endpoint directs its receives.
    #[inline(always)]
    pub fn direct(&self, selector: Selector, address: u64) -> Result<Selector> {
        let directed = self.directed && address != FI_ADDR_UNSPEC;
        let source: Option<Peer> = directed.then(|| self.addresses.peer(address)).transpose()?;
        Ok(selector.from(source))
    }

    /// Starts a receive whose entry has these `flags`.
    ///
    /// # Safety
    /// The buffer is writable until the receive completes.
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        selector: Selector,
        buffer: Buffer,
        context: Context,
        flags: u64,
    ) -> Result {
        // SAFETY: the caller's promise.
        let request = unsafe { self.engine.receive(selector, buffer, self.next_word()) }?;
        self.track(request, context, flags | FI_RECV);
        Ok(())
    }

    /// Like [`State::post`], for a claimed message.
    ///
    /// # Safety
    /// As for [`State::post`].
    pub unsafe fn post_claimed(
        &mut self,
        claim: Claim,
        buffer: Buffer,
        context: Context,
        flags: u64,
    ) -> Result {
        // SAFETY: the caller's promise.
        let request = unsafe { self.engine.receive_claimed(claim, buffer, self.next_word()) }?;
        self.track(request, context, flags | FI_RECV);
        Ok(())
    }

    /// The word by which the engine will name the next request that is tracked.
    #[inline(always)]
    fn next_word(&self) -> u64 {
        self.pending.vacant_key() as u64
    }

    #[inline(always)]
    fn track(&mut self, request: RequestId, context: Context, flags: u64) {
        self.pending.insert(Pending { context, flags, request });
    }

    /// Ends the record of the oldest completed message. Returns its entry as if it had succeeded,
    /// and its outcome if it did not.
    #[inline(always)]
    pub fn next_message(&mut self) -> Option<(Entry, Option<Outcome>)> {
        self.engine.read_completion(
            #[inline(always)]
            |completion| {
                let Pending { context, flags, .. } =
                    self.pending.remove(completion.context as usize);
                let mut entry = Entry::new(context, flags);
                if flags & FI_RECV != 0 {
                    describe(&mut entry, &completion.envelope);
                }
                let outcome = &completion.outcome;
                (entry, (!matches!(outcome, Outcome::Done)).then(|| outcome.clone()))
            },
        )
    }

    #[inline(never)]
    pub fn finish_message(&mut self, mut entry: Entry, unusual: Option<Outcome>) {
        self.ring_bells();
        let discarded = entry.flags & FI_DISCARD != 0;
        entry.flags &= !FI_DISCARD;
        let failure = match unusual.unwrap_or(Outcome::Done) {
            Outcome::Truncated { received } if !discarded => {
                let overflow = std::mem::replace(&mut entry.length, received) - received;
                Some(Failure { overflow, ..Failure::new(FI_ETRUNC) })
            }
            Outcome::Cancelled => Some(Failure::new(FI_ECANCELED)),
            Outcome::Failed(error) => {
                entry.length = 0;
                Some(error.into())
            }
            _ => None,
        };
        if entry.flags & FI_MULTI_RECV != 0 {
            self.advance_multi_receive(&mut entry);
        }
        match failure {
            Some(failure) => self.fail(entry, failure),
            None => self.succeed(entry),
        }
    }

    /// Asks to cancel the operation with this context. It is no error if that has completed.
    pub fn cancel(&mut self, context: Context) -> Result {
        require(context != 0, FI_ENOENT)?;
        self.collect();
        if self.withdraw_multi_receive(context)
            && let Some((_, pending)) = self.pending.iter().find(|(_, it)| it.context == context)
        {
            self.engine.cancel(pending.request);
        }
        Ok(())
    }
}

/// Enters what is known of a received message.
#[inline(always)]
pub fn describe(entry: &mut Entry, &Envelope { peer, tag, length, .. }: &Envelope) {
    (entry.source, entry.length) = (peer, length);
    (entry.tag, entry.data) = (tag.low(), tag.high().into());
    if tag.space() & HAS_DATA != 0 {
        entry.flags |= FI_REMOTE_CQ_DATA;
    }
}

/// A buffer that owns a copy of this one's bytes.
///
/// # Safety
/// The buffer is readable.
#[cold]
unsafe fn copy_of(engine: &mut Engine, buffer: Buffer) -> Result<Buffer> {
    require(buffer.len() <= MAX_INJECT, FI_EMSGSIZE)?;
    let mut bytes = Box::new_uninit_slice(buffer.len());
    // SAFETY: the caller's promise.
    unsafe { engine.copy_to_host(buffer, &mut bytes) }?;
    Ok(Buffer::Packed(Box::new(Copied { bytes, sent: 0 })))
}

struct Copied {
    bytes: Box<[MaybeUninit<u8>]>,
    sent: usize,
}

impl Packer for Copied {
    fn length(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, into: &mut [MaybeUninit<u8>]) -> usize {
        let length = into.len().min(self.bytes.len() - self.sent);
        into[..length].copy_from_slice(&self.bytes[self.sent..][..length]);
        self.sent += length;
        length
    }

    fn unpack(&mut self, _: Payload<'_>) {
        unreachable!("a copy is only sent");
    }
}
