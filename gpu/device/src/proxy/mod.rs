//! The proxy: a thread for each rank, which owns its endpoint.
//!
//! It always carries the hosts' collective steps and watches for lost ranks. Where the queued route
//! is the proxy, it also sends what this rank's kernels put into their rings, and carries out what
//! other proxies send.

mod batches;
mod mover;
mod origin;
mod ring;
mod target;
mod wire;

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use halyard::raw::{Engine, MatchedQueue, Pace, Pacer};
use halyard::{ActiveMessage, Error, ErrorKind, Peer, Result};
use halyard_hal::without_signals;

use self::batches::{BATCHES, Batches};
use self::mover::Mover;
use self::origin::Origin;
use self::ring::Ring;
use self::target::{STATIONS, Target};
use self::wire::{FRAME_BYTES, Frame, Step};
use crate::gpu::Gpu;
use crate::layout::Plan;
use crate::memory::{Extent, Pinned};

/// Nobody wakes the thread for a ring or a message, so its sleeps are timed, and grow.
const FIRST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
const LONGEST_SLEEP_WITH_RINGS: Duration = Duration::from_millis(1);
const TURNS_PER_INSPECTION: u32 = 1 << 14;

type Chore = Box<dyn FnOnce(&mut Proxy) + Send>;

/// Runs calls on the proxy's thread.
#[derive(Clone)]
pub struct Chores {
    queue: mpsc::Sender<Chore>,
    thread: thread::Thread,
}

impl Chores {
    pub fn run<T: Send + 'static>(
        &self,
        chore: impl FnOnce(&mut Proxy) -> T + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = mpsc::channel();
        _ = self.queue.send(Box::new(move |proxy| _ = answer.send(chore(proxy))));
        self.thread.unpark();
        answered.recv().map_err(|_| Error::new(ErrorKind::System, "the proxy thread has ended"))
    }
}

/// Dropping it stops the thread, and closes the endpoint.
pub struct Thread {
    chores: Chores,
    handle: Option<JoinHandle<()>>,
}

impl Thread {
    /// Also returns where each rank's collective messages arrive.
    pub fn start(
        engine: Engine,
        rank: usize,
        peers: Vec<Peer>,
    ) -> Result<(Self, Vec<mpsc::Receiver<ActiveMessage>>)> {
        let (inboxes, receivers): (Vec<_>, _) = peers.iter().map(|_| mpsc::channel()).unzip();
        let inboxes = inboxes.into_iter().map(Some).collect();
        let ranks = peers.iter().copied().zip(0..).collect();
        let links = Links { engine, rank, peers, ranks, inboxes };
        let (queue, chores) = mpsc::channel();
        let run = move || {
            Proxy { links, mover: None, relay: None, failure: None, stopping: false }.run(&chores)
        };
        let spawned =
            without_signals(|| thread::Builder::new().name("halyard-proxy".into()).spawn(run));
        let handle = spawned.map_err(|cause| Error::system("start the proxy thread", cause))?;
        let chores = Chores { queue, thread: handle.thread().clone() };
        Ok((Self { chores, handle: Some(handle) }, receivers))
    }

    pub fn chores(&self) -> Chores {
        self.chores.clone()
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        _ = self.chores.run(|proxy| proxy.stopping = true);
        _ = self.handle.take().map(JoinHandle::join);
    }
}

/// The endpoint, and which of its peers is which rank.
pub struct Links {
    engine: Engine,
    rank: usize,
    peers: Vec<Peer>,
    ranks: HashMap<Peer, usize>,
    /// `None` once the rank is lost.
    inboxes: Vec<Option<mpsc::Sender<ActiveMessage>>>,
}

impl Links {
    fn rank_of(&self, peer: Peer) -> Option<usize> {
        self.ranks.get(&peer).copied()
    }

    fn is_lost(&self, rank: usize) -> bool {
        self.inboxes[rank].is_none()
    }

    fn deliver_collectives(&mut self) {
        while let Some(message) = self.engine.next_active() {
            let inbox = self.rank_of(message.source).and_then(|rank| self.inboxes[rank].as_ref());
            _ = inbox.map(|inbox| inbox.send(message));
        }
    }

    /// Tells the host and kernels. They know of it before any operation fails for it.
    #[cold]
    fn lose(&mut self, rank: usize, mover: Option<&mut Mover>) -> Result<()> {
        self.deliver_collectives();
        if let (Some(_), Some(mover)) = (self.inboxes[rank].take(), mover)
            && let Some(flag) = mover.find(0, mover.plan.lost(rank), 4)
        {
            mover.store(flag, 1)?;
            mover.drain()?;
        }
        Ok(())
    }
}

/// The two halves of the proxy route, and the memory of their rings and frames.
struct Relay {
    origin: Origin,
    target: Target,
    _memory: Pinned,
}

/// The engine and the mover use the relay's memory, so they drop first.
pub struct Proxy {
    links: Links,
    mover: Option<Mover>,
    relay: Option<Relay>,
    /// Why it serves no more.
    failure: Option<Error>,
    stopping: bool,
}

impl Proxy {
    /// Starts to tell kernels of lost ranks and, given the rings' length, to serve the proxy route.
    /// Returns the two words by which kernels find the rings.
    pub fn attend(
        &mut self,
        gpu: Option<Arc<Gpu>>,
        plan: Plan,
        ring_slots: Option<usize>,
    ) -> Result<[u64; 2]> {
        gpu.as_ref().map_or(Ok(()), |gpu| gpu.adopt_thread())?;
        self.mover = Some(Mover::new(gpu.as_ref(), plan)?);
        let Some(slots) = ring_slots else { return Ok([0; 2]) };

        let ring_bytes = (plan.contexts * Ring::bytes(slots)).next_multiple_of(4096);
        let memory =
            Pinned::new(gpu.as_ref(), ring_bytes + 2 * (BATCHES + STATIONS) * FRAME_BYTES)?;
        let (start, mut used) = (memory.pointer(), ring_bytes);
        // SAFETY: each ring has its own part of the memory, which the relay keeps.
        let ring = |index| unsafe { Ring::new(start.add(index * Ring::bytes(slots)), slots) };
        let mut frame = || {
            used += FRAME_BYTES;
            // SAFETY: as above, for two frames to each batch and station.
            unsafe { Frame::new(start.add(used - FRAME_BYTES)) }
        };
        let origin =
            Origin::new((0..plan.contexts).map(ring), Batches::new(plan.ranks, &mut frame));
        let target = Target::new(self.links.peers.len(), frame);
        let relay = self.relay.insert(Relay { origin, target, _memory: memory });
        (0..STATIONS).try_for_each(|index| relay.target.listen(&mut self.links, index))?;
        // This fails now, and not at a kernel's first operation, if `self` is not a backend.
        let own = self.links.peers[self.links.rank];
        self.links.engine.probe(wire::reply_to(0, own))?;
        Ok([start as u64, slots as u64])
    }

    /// The caller keeps `extent` valid until it is replaced or the thread has stopped.
    pub fn set_window(&mut self, window: usize, extent: Extent) -> Result<()> {
        // SAFETY: as stated.
        self.mover.as_mut().map_or(Ok(()), |mover| unsafe { mover.set_window(window, extent) })
    }

    /// A rank that cannot be sent to is reported by its inbox.
    pub fn send_to_others(&mut self, round: u32, bytes: &[u8]) {
        let Links { engine, rank, peers, .. } = &mut self.links;
        for (_, &peer) in peers.iter().enumerate().filter(|(other, _)| other != rank) {
            _ = engine.send_active(peer, round, bytes);
        }
    }

    /// Fails once the proxy has stopped.
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Whether all that kernels have posted is complete.
    pub fn is_drained(&self) -> bool {
        self.relay.as_ref().is_none_or(|relay| relay.origin.is_drained())
    }

    /// See [`Origin::recover`]. The failure that a stopped proxy has left in the rings must stay.
    pub fn recover(&mut self, context: usize, reserved: u64) -> Result<bool> {
        self.check()?;
        Ok(self.relay.as_mut().is_none_or(|relay| relay.origin.recover(context, reserved)))
    }

    fn run(mut self, chores: &mpsc::Receiver<Chore>) {
        if let Err(error) = self.serve(chores) {
            let error = Error::new(error.kind(), format_args!("the proxy has stopped: {error}"));
            halyard_config::error!("{error}");
            self.failure = Some(error);
            self.relay.iter().for_each(|relay| relay.origin.give_up());
            _ = self.links.engine.shut_down();
            self.links.inboxes.fill(None);
            // Kernels may still write to the rings, so those stay until the communicator closes.
            while let Some(chore) = (!self.stopping).then(|| chores.recv().ok()).flatten() {
                chore(&mut self);
            }
        }
        _ = self.mover.as_mut().map(Mover::drain);
        // Whatever is still unsent has had its time, and closing has reported it.
        if !self.is_drained() {
            self.links.peers.iter().for_each(|&peer| _ = self.links.engine.remove_peer(peer));
        }
    }

    fn serve(&mut self, chores: &mpsc::Receiver<Chore>) -> Result<()> {
        let (mut pacer, mut sleep, mut turns) = (self.pacer(), FIRST_SLEEP, 0u32);
        while !self.stopping {
            turns = turns.wrapping_add(1);
            let mut pace = Pace::Poll;
            if self.turn()? {
                pacer.busy();
                sleep = FIRST_SLEEP;
            } else {
                pace = pacer.idle();
            }
            if pace == Pace::Sleep {
                thread::park_timeout(sleep);
                let longest =
                    self.relay.as_ref().map_or(LONGEST_SLEEP, |_| LONGEST_SLEEP_WITH_RINGS);
                sleep = (sleep * 5 / 4).min(longest);
            }
            if pace == Pace::Sleep || turns.is_multiple_of(TURNS_PER_INSPECTION) {
                self.inspect()?;
            }
            if let Ok(chore) = chores.try_recv() {
                chore(self);
                (pacer, sleep) = (self.pacer(), FIRST_SLEEP);
            }
        }
        Ok(())
    }

    fn pacer(&self) -> Pacer {
        let settings = self.links.engine.settings();
        Pacer::new(self.relay.as_ref().map_or(settings.spin_time, |_| settings.device_proxy_spin))
    }

    /// Says whether anything happened.
    #[inline]
    fn turn(&mut self) -> Result<bool> {
        let links = &mut self.links;
        let busy = links.engine.progress();
        links.deliver_collectives();
        let (Some(Relay { origin, target, .. }), Some(mover)) = (&mut self.relay, &mut self.mover)
        else {
            return Ok(busy);
        };
        while let Some(completion) = links.engine.next_completion() {
            match Step::split(completion.context) {
                (Step::RequestReceived, index) => target.on_request(links, index, completion)?,
                (Step::ReplySent, index) => target.listen(links, index)?,
                (step, index) => origin.batches.on_completion(index, step, completion),
            }
        }
        Ok(busy | target.serve(links, mover)? | origin.turn(links, mover)?)
    }

    /// Looks for what no completion tells of.
    #[cold]
    fn inspect(&mut self) -> Result<()> {
        let links = &self.links;
        let lost = links.engine.lost_peers().filter_map(|(peer, error)| {
            let rank = links.rank_of(peer).filter(|&rank| !links.is_lost(rank))?;
            match error.kind() {
                ErrorKind::PeerLost => halyard_config::debug!("rank {rank}: {error}"),
                _ => halyard_config::warn!("rank {rank}: {error}"),
            }
            Some(rank)
        });
        for rank in lost.collect::<Vec<_>>() {
            self.links.lose(rank, self.mover.as_mut())?;
        }
        self.mover.as_ref().map_or(Ok(()), Mover::check)
    }
}
