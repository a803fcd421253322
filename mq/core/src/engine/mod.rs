//! The engine: matching, eager and rendezvous protocols, flow control and progress.
//!
//! It takes `&mut self`, never blocks, and runs no user code but packers. While a backend delivers
//! frames it cannot also send, so arrivals change only [`State`], and leave replies as chores.

mod active;
mod ages;
mod arrive;
mod close;
mod flow;
mod gpu;
mod link;
mod peers;
mod pool;
mod receive;
mod rendezvous;
mod report;
mod send;
mod survey;
mod transmit;
mod turns;
mod wire;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use halyard_config::Settings;
use halyard_hal::{
    Buffer, Claim, Completion, Error, MatchedQueue, Peer, RequestId, Rest, Result, Selector,
    SendMode, Span, Tag,
};
use halyard_hal::{Envelope, Outcome};
use halyard_select::{Backends, Lane};

pub use self::active::ActiveMessage;
use self::flow::Flow;
use self::gpu::Gpu;
use self::link::Links;
use self::pool::Pool;
pub use self::receive::Started;
use self::receive::{Message, Receive, Waiting};
use self::rendezvous::Transfers;
use self::report::Counters;
use self::send::Send;
use self::survey::Books;
use crate::Address;
use crate::matcher::{Posted, Unexpected};
use crate::one_sided::Domain;
use crate::queue::Queue;
use crate::service::{Offering, Service};
use crate::slab::{Handle, Slab};
use crate::wait::Sleeper;

/// One endpoint's engine, for faces and for callers who manage their own buffers.
///
/// Its messaging calls are those of [`MatchedQueue`]. Dropping it is [`Engine::close`].
pub struct Engine {
    backends: Backends,
    state: State,
    /// The lane behind each of the service thread's offerings.
    offered: Vec<Lane>,
    sleeper: Arc<Sleeper>,
    domain: Domain,
    settings: Settings,
    /// The process that opened it. A forked child must leave it alone.
    process: u32,
}

/// All of an engine but its backends.
struct State {
    links: Links,
    posted: Posted<Waiting>,
    /// The buffers of posted receives that are not spans of host memory.
    parked: Slab<Buffer>,
    receives: Slab<Receive>,
    messages: Slab<Message>,
    unexpected: Unexpected,
    sends: Slab<Send>,
    completions: Queue<Completion>,
    actives: VecDeque<ActiveMessage>,
    /// Whether `backlogged`, `transfers`, `gpu` or `failures` may hold anything.
    chores: bool,
    /// Peers with frames waiting to leave.
    backlogged: Vec<Peer>,
    transfers: Transfers,
    /// Peers that have failed, and are still attached.
    failures: Vec<Peer>,
    flow: Flow,
    pool: Pool,
    counters: Counters,
    books: Box<Books>,
    /// Whether a flush has found that only frames already sent are in its way.
    flushing: bool,
    closing: bool,
    /// Why the first send that failed while closing did.
    failure_in_closing: Option<Error>,
    service: Service,
    gpu: Box<Gpu>,
}

/// Set in the [`RequestId`] of a send. Indices stay below it, since memory runs out first.
const SEND_BIT: u64 = 1 << 31;

impl Engine {
    /// The longest message that [`MatchedQueue::inject`] takes.
    pub const MAX_INJECT: usize = 4096;
    /// The longest active message.
    pub const MAX_ACTIVE: usize = 1 << 20;

    /// Opens the backends that `settings` allow, and starts the service thread.
    pub fn open(settings: &Settings) -> Result<Self> {
        Self::open_with(settings, None)
    }

    /// Opens an engine that all who know the job's `secret` can reach by [`Address::short`].
    #[doc(hidden)]
    pub fn open_in_job(settings: &Settings, secret: [u8; 16]) -> Result<Self> {
        Self::open_with(settings, Some(secret))
    }

    fn open_with(settings: &Settings, job: Option<[u8; 16]>) -> Result<Self> {
        let backends = Backends::open(settings)?;
        let outward = || backends.lanes().filter(|&(_, lane)| lane != Lane::Loopback);
        let offering = |(name, lane): (&str, Lane)| Offering {
            name: name.into(),
            card: backends.card(lane),
            network: backends.is_network(lane),
            shortfall: backends.shortfall(lane),
        };
        let (domain, service) = Domain::start(settings, job, outward().map(offering).collect())?;
        let descriptors = backends.lanes().filter_map(|(_, lane)| backends.wait_descriptor(lane));
        let sleeper = Arc::new(Sleeper::new(descriptors.chain([service.news_descriptor()]))?);
        let offered = outward().map(|(_, lane)| lane).collect();
        let state = State {
            links: Links::default(),
            parked: Slab::default(),
            receives: Slab::default(),
            posted: Posted::default(),
            messages: Slab::default(),
            unexpected: Unexpected::default(),
            sends: Slab::default(),
            completions: Queue::default(),
            actives: VecDeque::new(),
            chores: false,
            backlogged: Vec::new(),
            transfers: Transfers::default(),
            failures: Vec::new(),
            flow: Flow::new(settings),
            pool: Pool::default(),
            counters: Counters::default(),
            books: Box::default(),
            flushing: false,
            closing: false,
            failure_in_closing: None,
            gpu: Gpu::new(settings, domain.clone(), service.handle()),
            service,
        };
        let (settings, process) = (settings.clone(), std::process::id());
        let mut this = Self { backends, state, offered, sleeper, domain, settings, process };
        this.link_to_self();
        Ok(this)
    }

    /// What another endpoint needs to reach this one.
    pub fn address(&self) -> &Address {
        self.state.service.address()
    }

    /// The endpoint's one-sided half, which needs no lock.
    pub fn domain(&self) -> Domain {
        self.domain.clone()
    }

    /// The settings that it was opened with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The descriptor that an event loop watches for reading, after [`Engine::arm`].
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.sleeper.descriptor()
    }

    /// Prepares to sleep. `true` means that nothing happened, and that [`Engine::descriptor`] will
    /// turn readable when something may have. After `false`, take the completions and try again.
    pub fn arm(&mut self) -> bool {
        self.sleeper.clear();
        let rest = self.backends.arm();
        if self.progress() || rest == Rest::Busy || self.state.transfers.can_advance() {
            self.sleeper.stirred();
            return false;
        }
        self.state.mark_time();
        // Nobody tells a sender when a shared inbox has room again, or when a GPU's copy has ended.
        if rest == Rest::Timed || !self.state.backlogged.is_empty() || self.state.gpu.is_busy() {
            self.sleeper.set_alarm();
        }
        true
    }

    /// For a thread about to sleep while another, which armed earlier, watches the descriptor. That
    /// one knows nothing of a frame that a probe has queued since, nor of a flush, so it must wake.
    pub(crate) fn remind_watcher(&mut self) {
        if std::mem::take(&mut self.state.flushing) || self.state.chores {
            self.sleeper.set_alarm();
        }
    }

    /// [`MatchedQueue::next_completion`] for hot paths: `read` sees the completion where it lies.
    /// Moving one that was just written stalls the processor for longer than matching it took.
    #[inline(always)]
    #[doc(hidden)]
    pub fn read_completion<R>(&mut self, read: impl FnOnce(&Completion) -> R) -> Option<R> {
        self.state.completions.pop_with(
            #[inline(always)]
            |slot| Some(read(slot.as_ref()?)),
        )
    }

    pub(crate) fn sleeper(&self) -> &Arc<Sleeper> {
        &self.sleeper
    }

    #[inline(never)]
    fn do_chores(&mut self) -> bool {
        let mut any = false;
        if self.state.service.has_news() {
            any = self.take_news();
            self.state.obey_summons();
        }
        any |= self.advance_transfers();
        any |= self.state.gpu.is_busy() && self.advance_gpu();
        any |= self.transmit_backlog();
        any |= self.detach_failed();
        self.deregister_finished();
        let state = &mut self.state;
        state.chores =
            !state.backlogged.is_empty() || state.transfers.can_advance() || state.gpu.is_busy();
        any
    }
}

impl State {
    #[inline(always)]
    fn complete(&mut self, context: u64, envelope: Envelope, outcome: Outcome) {
        // Nothing to drop on unwinding, so that the outcome can stay in registers.
        let outcome = ManuallyDrop::new(outcome);
        self.completions.push_with(
            #[inline(always)]
            move || Completion::new(context, envelope, ManuallyDrop::into_inner(outcome)),
        );
    }
}

impl MatchedQueue for Engine {
    #[inline(always)]
    unsafe fn send(
        &mut self,
        peer: Peer,
        tag: Tag,
        buffer: Buffer,
        mode: SendMode,
        context: u64,
    ) -> Result<Option<RequestId>> {
        let pending = match buffer {
            Buffer::Span(span) => {
                // SAFETY: the caller's promise.
                if mode == SendMode::Standard && unsafe { self.send_at_once(peer, tag, span) } {
                    return Ok(None);
                }
                // Built again, so that on the way above its fields stay in registers.
                self.send_in_turn(peer, tag, span.into(), mode, context)?
            }
            Buffer::Packed(packer) => {
                self.send_in_turn(peer, tag, Buffer::Packed(packer), mode, context)?
            }
        };
        Ok(pending.map(|handle| RequestId(handle.0 | SEND_BIT)))
    }

    #[inline(always)]
    unsafe fn inject(&mut self, peer: Peer, tag: Tag, span: Span) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe {
            if span.len() <= Self::MAX_INJECT && self.send_at_once(peer, tag, span) {
                return Ok(true);
            }
            self.inject_copy(peer, tag, span)
        }
    }

    #[inline(always)]
    unsafe fn receive(
        &mut self,
        selector: Selector,
        buffer: Buffer,
        context: u64,
    ) -> Result<RequestId> {
        let buffer = match buffer {
            // SAFETY: the caller's promise.
            Buffer::Span(span) => match unsafe { self.receive_at_once(selector, span, context) } {
                Some(Started::Pending(request)) => return Ok(request),
                Some(Started::Received(envelope)) => {
                    self.state.complete(context, envelope, Outcome::Done);
                    return Ok(RequestId(Handle::STALE.0));
                }
                // Built again, so that on the ways above its fields stay in registers.
                None => Span::new(span.address(), span.len()).with_kind(span.kind()).into(),
            },
            packed => packed,
        };
        // Likewise.
        let Selector { source, tag, ignore, .. } = selector;
        let selector = Selector::tag(tag).ignoring(ignore).from(source);
        self.receive_in_full(selector, buffer, context).map(|handle| RequestId(handle.0))
    }

    fn probe(&mut self, selector: Selector) -> Result<Option<Envelope>> {
        Ok(self.state.probe_for(selector)?.map(|index| self.state.envelope(index)))
    }

    fn claim(&mut self, selector: Selector) -> Result<Option<(Claim, Envelope)>> {
        Ok(self.state.probe_for(selector)?.map(|index| self.state.claim(index)))
    }

    unsafe fn receive_claimed(
        &mut self,
        claim: Claim,
        buffer: Buffer,
        context: u64,
    ) -> Result<RequestId> {
        let (index, buffer) =
            (self.state.claimed(Handle(claim.0))?, self.state.gpu.settle(buffer)?);
        self.receive_kept(index, buffer, context);
        Ok(RequestId(Handle::STALE.0))
    }

    fn cancel(&mut self, request: RequestId) {
        if request.0 & SEND_BIT == 0 {
            self.state.stop_waiting(Handle(request.0), Outcome::Cancelled);
        } else {
            self.state.cancel_send(Handle(request.0 & !SEND_BIT));
            self.transmit_backlog();
        }
    }

    #[inline]
    fn progress(&mut self) -> bool {
        let arrived = self.backends.poll(&mut self.state);
        if self.state.chores || self.state.service.has_news() {
            return self.do_chores() | arrived;
        }
        arrived
    }

    #[inline(always)]
    fn next_completion(&mut self) -> Option<Completion> {
        self.state.completions.pop_with(Option::take)
    }
}

impl AsMut<Self> for Engine {
    #[inline]
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

/// The error for an argument that is out of range or stale.
#[cold]
pub(crate) fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(halyard_hal::ErrorKind::Invalid, message)
}
