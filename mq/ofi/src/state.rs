//! All that an endpoint keeps under its lock, and where the end of an operation is made known.
//!
//! An operation's flags are those of its completion entry, plus `FI_COMPLETION` if success is to be
//! reported. Failure always is.

use std::sync::Arc;

use halyard::raw::{Engine, MatchedQueue, Shared};
use nix::sys::eventfd::EventFd;
use slab::Slab;

use crate::abi::*;
use crate::address_vector::Peers;
use crate::counter::Counts;
use crate::entries::{Entries, Entry, Failure};
use crate::messages::Pending;
use crate::multi_receive::Buffers;
use crate::one_sided::OneSided;

/// An endpoint's state. Its queues and counters keep it alive, so they may close in any order.
pub type Core = Arc<Shared<State>>;

pub struct State {
    /// Before the engine, so that its operations end while the service thread still runs.
    pub one_sided: OneSided,
    pub engine: Engine,
    pub addresses: Peers,
    /// Sends and receives that the engine has yet to complete, by the word that it was given.
    pub pending: Slab<Pending>,
    pub multi_receive: Buffers,
    pub transmit: Side,
    pub receive: Side,
    /// Whether a receive heeds its source address.
    pub directed: bool,
    /// Entries on their way to completion queues. Sides that share a queue share one of these.
    pub queues: [Entries; 2],
    /// Bound counters, each with the flags of the operations that it counts.
    counters: Vec<(Arc<Counts>, u64)>,
    /// The union of those flags.
    pub counted: u64,
    /// Those of the queues on whose descriptors a thread may be asleep.
    bells: Vec<Arc<EventFd>>,
    closed: bool,
}

/// The endpoint's transmit or receive context.
pub struct Side {
    /// An index of `queues`, or past their end.
    pub queue: usize,
    /// The flags of calls that take none.
    pub defaults: u64,
    /// `FI_COMPLETION`, unless the binding is selective.
    pub forced: u64,
}

impl Side {
    const UNBOUND: Self = Self { queue: usize::MAX, defaults: 0, forced: 0 };

    pub fn is_bound(&self) -> bool {
        self.queue != Self::UNBOUND.queue
    }

    /// The flags of a call that has these `given`, if any.
    #[inline(always)]
    pub fn flags(&self, given: Option<u64>) -> u64 {
        given.unwrap_or(self.defaults) | self.forced
    }
}

impl State {
    pub fn new(engine: Engine) -> Self {
        Self {
            one_sided: OneSided::new(engine.domain()),
            engine,
            addresses: Peers::default(),
            pending: Slab::new(),
            multi_receive: Buffers::default(),
            transmit: Side::UNBOUND,
            receive: Side::UNBOUND,
            directed: false,
            queues: Default::default(),
            counters: Vec::new(),
            counted: 0,
            bells: Vec::new(),
            closed: false,
        }
    }

    /// Sees out what was sent. What is left ends with no completion, as libfabric has it.
    pub fn close(&mut self) {
        self.finish_one_sided_before_closing();
        (self.transmit, self.receive, self.counted) = (Side::UNBOUND, Side::UNBOUND, 0);
        if let Err(error) = self.engine.shut_down() {
            halyard_config::warn!("{error}");
        }
        while self.engine.next_completion().is_some() {}
        self.pending.clear();
        self.closed = true;
    }

    /// Whether it has closed, and all its entries have been read.
    pub fn is_spent(&self) -> bool {
        self.closed && self.queues.iter().all(Entries::is_empty)
    }

    pub fn bind_counter(&mut self, counts: Arc<Counts>, events: u64) {
        self.counted |= events;
        self.counters.push((counts, events));
    }

    /// Has the next [`State::ring_bells`] ring `bell`.
    pub fn hang_bell(&mut self, bell: &Arc<EventFd>) {
        if !self.bells.iter().any(|other| Arc::ptr_eq(other, bell)) {
            self.bells.push(bell.clone());
        }
    }

    /// Wakes the sleepers on queues' descriptors, which the engine does only for what peers do.
    #[inline(always)]
    pub fn ring_bells(&mut self) {
        #[cold]
        #[inline(never)]
        fn ring(bells: &mut Vec<Arc<EventFd>>) {
            bells.drain(..).for_each(|bell| _ = bell.write(1));
        }
        if !self.bells.is_empty() {
            ring(&mut self.bells);
        }
    }

    /// Moves all that has completed to its queue and counter.
    #[inline(never)]
    pub fn collect(&mut self) {
        while let Some((entry, unusual)) = self.next_message() {
            self.finish_message(entry, unusual);
        }
        if self.has_one_sided_work() {
            self.collect_one_sided();
        }
    }

    #[inline(always)]
    pub fn succeed(&mut self, entry: Entry) {
        self.count(entry.flags, true);
        self.report(entry);
    }

    #[cold]
    pub fn fail(&mut self, entry: Entry, failure: Failure) {
        self.count(entry.flags, false);
        self.report_failure(entry, failure);
    }

    /// Like [`State::succeed`], for what no counter counts.
    #[inline(always)]
    pub fn report(&mut self, entry: Entry) {
        if entry.flags & FI_COMPLETION != 0
            && let Some(queue) = self.entries_for(entry.flags)
        {
            queue.push(entry);
        }
    }

    /// Like [`State::fail`], for what no counter counts.
    pub fn report_failure(&mut self, entry: Entry, failure: Failure) {
        if let Some(queue) = self.entries_for(entry.flags) {
            queue.push_failure(entry, failure);
        }
    }

    #[inline(always)]
    fn entries_for(&mut self, flags: u64) -> Option<&mut Entries> {
        let index = self.queue_for(flags);
        self.queues.get_mut(index)
    }

    /// The index in `queues` for an entry with these flags.
    #[inline(always)]
    pub fn queue_for(&self, flags: u64) -> usize {
        let inbound = flags & (FI_RECV | FI_REMOTE_WRITE) != 0;
        if inbound { self.receive.queue } else { self.transmit.queue }
    }

    #[inline(always)]
    pub fn count(&self, flags: u64, succeeded: bool) {
        if flags & self.counted != 0 {
            self.add_to_counters(flags, succeeded);
        }
    }

    #[inline(never)]
    fn add_to_counters(&self, flags: u64, succeeded: bool) {
        for (counts, _) in self.counters.iter().filter(|(_, events)| flags & events != 0) {
            counts.add(succeeded, 1);
        }
    }
}

impl AsMut<Engine> for State {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}
