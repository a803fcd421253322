//! The engine's side of buffers on GPUs. [`halyard_cuda::Mover`] makes the copies.
//!
//! A buffer's kind is settled when it is posted, so from then on [`MemoryKind::Cuda`] means a GPU
//! and any other kind the host. A short message is copied to the host and sent like any other. A
//! long one is offered, and its receiver picks the way: a NIC's get, a copy from GPU to GPU, the
//! sender's bounce buffers, or frames. Where one fails, the next is taken.

mod errand;
mod feed;
mod landing;
mod offer;
mod pull;
mod vector;

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem::MaybeUninit;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use halyard_config::{Settings, warn_once};
use halyard_cuda::{Context, Mover, Pool, may_be_on_gpu, stays_put};
use halyard_hal::{Buffer, Error, MemoryKind, Peer, Result, Rights, Span};
use halyard_select::Lane;

use self::feed::{Feed, Piece};
use self::landing::{Ending, Loan};
use self::offer::Note;
use self::pull::{Lender, Pull};
use super::link::Route;
use super::{Engine, State};
use crate::one_sided::Domain;
use crate::service;

/// `docs/gpu.md` says what each means.
#[derive(Default)]
struct Counters {
    rdma_bytes: u64,
    shared_bytes: u64,
    ipc_refused: u64,
    rdma_refused: u64,
    sharing_refused: u64,
    pool_exhausted: u64,
}

pub struct Gpu {
    pub mover: Mover,
    settings: Settings,
    domain: Domain,
    service: service::Handle,
    counters: Counters,
    /// The peers that are in this process.
    kin: Vec<Peer>,
    /// While it is held, a thread reminds the engine to sweep.
    reminders: Option<mpsc::Sender<()>>,

    pool: Option<Pool>,
    /// What is being sent to each peer that has fetched anything.
    feeds: Vec<Feed>,
    /// The first pieces of offers that are not fetched yet, by send.
    prefetched: HashMap<u64, Piece>,
    /// Our bounce buffers that local peers are reading.
    lent: Vec<(Peer, usize)>,

    /// What came with each offer from a GPU that has not matched, by sender and send.
    notes: HashMap<(Peer, u64), Note>,
    /// Matched offers whose way is not settled.
    pulls: VecDeque<Pull>,
    /// The peers' allocations that would not open.
    refused: HashSet<(Peer, u64)>,
    lenders: HashMap<Peer, Lender>,
    /// The peers' bounce buffers that we are reading.
    loans: VecDeque<Loan>,
    /// Receives that wait only for copies from the host, and for copies from GPUs.
    landing: VecDeque<Ending>,
    crossing: VecDeque<Ending>,
    /// Last, so that it is dropped after all that defers a release.
    _farewell: Farewell,
}

/// Gives deferred releases a moment, so that they do not race with the program's exit.
struct Farewell;

impl Drop for Farewell {
    fn drop(&mut self) {
        halyard_cuda::settle(Duration::from_millis(250));
    }
}

/// The buffer's span, if that is on a GPU.
#[inline(always)]
pub fn on_gpu(buffer: &Buffer) -> Option<Span> {
    match *buffer {
        Buffer::Span(span) if span.kind() == MemoryKind::Cuda => Some(span),
        _ => None,
    }
}

/// Whether the lane's peers can map our memory.
fn is_local(lane: Lane) -> bool {
    matches!(lane, Lane::Shm | Lane::Loopback)
}

impl Gpu {
    pub fn new(settings: &Settings, domain: Domain, service: service::Handle) -> Box<Self> {
        Box::new(Self {
            mover: Mover::new(settings),
            settings: settings.clone(),
            domain,
            service,
            counters: Counters::default(),
            kin: Vec::new(),
            reminders: None,
            pool: None,
            feeds: Vec::new(),
            prefetched: HashMap::new(),
            lent: Vec::new(),
            notes: HashMap::new(),
            pulls: VecDeque::new(),
            refused: HashSet::new(),
            lenders: HashMap::new(),
            loans: VecDeque::new(),
            landing: VecDeque::new(),
            crossing: VecDeque::new(),
            _farewell: Farewell,
        })
    }

    /// False only if the span is in host memory. It comes field by field, so that a caller which
    /// seldom asks can keep it in registers.
    #[cold]
    pub fn claims(&self, address: *const u8, length: usize, kind: MemoryKind) -> bool {
        let span = Span::new(address, length).with_kind(kind);
        self.mover.inspect(span).map_or(true, |span| span.kind() == MemoryKind::Cuda)
    }

    /// The buffer with its kind settled.
    #[inline]
    pub fn settle(&self, buffer: Buffer) -> Result<Buffer> {
        match buffer {
            Buffer::Span(span) if may_be_on_gpu(span) => self.mover.inspect(span).map(Buffer::Span),
            Buffer::Packed(packer) if packer.spans().iter().any(|&span| may_be_on_gpu(span)) => {
                vector::settle(packer, &self.mover, &self.settings).map(Buffer::Packed)
            }
            host => Ok(host),
        }
    }

    /// The span if it is in host memory, and else a copy of it at `room`.
    ///
    /// # Safety
    /// The span is readable, and fits in `room`.
    #[inline]
    pub unsafe fn bring_to_host(&mut self, span: Span, room: *mut u8) -> Result<Span> {
        let mut address = span.address();
        if let Some(span) = on_gpu(&self.settle(span.into())?) {
            // SAFETY: the caller's promise.
            unsafe { self.mover.read(span, room) }?;
            address = room;
        }
        Ok(Span::new(address, span.len()).with_kind(MemoryKind::Host))
    }

    /// Whether progress has anything to do here.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.feeds.len() + self.pulls.len() + self.loans.len() > 0 || self.is_copying()
    }

    fn is_copying(&self) -> bool {
        self.landing.len() + self.crossing.len() > 0
    }

    /// Whether the route's backend may be given `span`. `tcp` has transfers too, but copies by CPU.
    pub fn nic_reaches(&self, route: Option<Route>, span: Span) -> bool {
        let nic = |Route { lane, reach }| {
            matches!(lane, Lane::Plugin(_)) && reach.transfers.contains(Rights::READ)
        };
        self.settings.cuda_rdma && route.is_some_and(nic) && stays_put(span)
    }

    /// Notes what came of giving a NIC `length` bytes of GPU memory.
    pub fn count_rdma(&mut self, length: usize, result: std::result::Result<(), &Error>) {
        match result {
            Ok(()) => self.counters.rdma_bytes += length as u64,
            Err(why) => {
                warn_once!("GPUDirect RDMA failed, so GPU messages take bounce buffers: {why}");
                self.counters.rdma_refused += 1;
            }
        }
    }

    pub fn add_kin(&mut self, peer: Peer) {
        self.kin.push(peer);
    }

    /// Drops what is kept for `peer`, whose sends and receives have ended.
    pub fn forget(&mut self, peer: Peer) {
        self.kin.retain(|&other| other != peer);
        self.notes.retain(|&(sender, _), _| sender != peer);
        self.pulls.retain(|pull| pull.peer != peer);
        // A peer that we gave up on may still read what we lent it, so that is never used again.
        self.lent.retain(|&(borrower, _)| borrower != peer);
        self.mover.forget(peer, self.lenders.remove(&peer).and_then(Lender::into_buffers));
        self.arrange_sweeps();
    }

    pub fn sweep(&mut self) {
        self.mover.sweep();
        self.domain.gpu().mover().sweep();
        self.arrange_sweeps();
    }

    fn arrange_sweeps(&mut self) {
        if !self.mover.holds_imports() && !self.domain.gpu().mover().holds_imports() {
            self.reminders = None;
        } else if self.reminders.is_none() {
            let (service, (held, dropped)) = (self.service.clone(), mpsc::channel());
            let period = self.settings.cuda_ipc_idle_time.max(Duration::from_millis(1));
            let remind = move || {
                while dropped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                    service.remind();
                }
            };
            if let Err(why) = halyard_cuda::spawn(remind) {
                warn_once!(
                    "{why}, so peers' GPU memory stays open up to HALYARD_CUDA_IPC_CACHE_BYTES"
                );
            }
            self.reminders = Some(held);
        }
    }

    pub fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let counters = &self.counters;
        let one_sided = self.domain.gpu().mover().counters();
        self.mover.counters().into_iter().chain(one_sided).chain([
            ("rdma_bytes", counters.rdma_bytes),
            ("shared_bytes", counters.shared_bytes),
            ("ipc_refused", counters.ipc_refused),
            ("rdma_refused", counters.rdma_refused),
            ("sharing_refused", counters.sharing_refused),
            ("pool_exhausted", counters.pool_exhausted),
        ])
    }
}

impl Engine {
    /// Says whether anything happened.
    #[inline(never)]
    pub(super) fn advance_gpu(&mut self) -> bool {
        let state = &mut self.state;
        state.advance_pulls() | state.advance_landings() | self.advance_feeds()
    }

    /// Copies as much of `buffer` as fits into `room`, whatever memory it is in, and waits for that.
    ///
    /// # Safety
    /// The buffer is readable during the call.
    #[doc(hidden)]
    pub unsafe fn copy_to_host(
        &mut self,
        buffer: Buffer,
        room: &mut [MaybeUninit<u8>],
    ) -> Result<()> {
        let to = Span::new(room.as_mut_ptr().cast(), room.len()).with_kind(MemoryKind::Host);
        match self.state.gpu.settle(buffer)? {
            // SAFETY: the caller's promise, and an exclusive slice overlaps nothing.
            Buffer::Span(from) => unsafe { self.state.gpu.mover.copy(to, from) },
            Buffer::Packed(mut packer) => {
                let whole = packer.pack(room) >= packer.length().min(room.len());
                whole.then_some(()).ok_or_else(|| super::invalid("a packer stopped short"))
            }
        }
    }

    /// Makes the streams and pins the memory that copies in `context` will need.
    pub(crate) fn prepare_gpu(&mut self, context: Context) -> Result<()> {
        let Gpu { mover, pool, settings, .. } = &mut *self.state.gpu;
        mover.prepare(context, feed::pool_of(pool, settings)?.buffers())
    }
}

impl State {
    /// Waits until no copy fills a receive's buffer, or for `HALYARD_CLOSE_TIMEOUT`.
    pub(super) fn await_landings(&mut self) {
        let start = Instant::now();
        while self.gpu.is_copying() && start.elapsed() < self.gpu.settings.close_timeout {
            if !self.advance_landings() {
                std::thread::yield_now();
            }
        }
    }
}
