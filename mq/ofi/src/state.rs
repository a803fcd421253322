//! All that a domain keeps under its lock, and where the end of an operation is made known.
//!
//! An operation's flags are those of its completion entry, plus `FI_COMPLETION` if success is to be
//! reported. Failure always is.

use halyard::raw::{Engine, MatchedQueue};
use slab::Slab;

use crate::abi::*;
use crate::address_vector::Addresses;
use crate::counter::Counts;
use crate::messages::Pending;
use crate::multi_receive::Buffers;
use crate::one_sided::OneSided;
use crate::queue::{Entries, Entry, Failure};

pub struct State {
    /// Before the engine, so that its operations end while the service thread still runs.
    pub one_sided: OneSided,
    pub engine: Engine,
    pub addresses: Addresses,
    /// Sends and receives that the engine has yet to complete, by the word that it was given.
    pub pending: Slab<Pending>,
    pub multi_receive: Buffers,
    pub transmit: Side,
    pub receive: Side,
    /// Whether a receive heeds its source address.
    pub directed: bool,
    pub has_had_endpoint: bool,
    /// By the number that each object keeps. Numbers are never reused, so a binding cannot stray.
    pub queues: Vec<Entries>,
    pub counters: Vec<Counts>,
    /// Bound counters, each with the flags of the operations that it counts.
    pub counted: Vec<(usize, u64)>,
}

/// The endpoint's transmit or receive context.
pub struct Side {
    /// The bound queue's number, or one that no queue has.
    pub queue: usize,
    /// The flags of calls that take none.
    pub defaults: u64,
    /// `FI_COMPLETION`, unless the binding is selective.
    pub forced: u64,
}

impl Side {
    pub const UNBOUND: Self = Self { queue: usize::MAX, defaults: 0, forced: 0 };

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
            addresses: Addresses::default(),
            pending: Slab::new(),
            multi_receive: Buffers::default(),
            transmit: Side::UNBOUND,
            receive: Side::UNBOUND,
            directed: false,
            has_had_endpoint: false,
            queues: Vec::new(),
            counters: Vec::new(),
            counted: Vec::new(),
        }
    }

    /// Moves all that has completed to its queue and counter.
    #[inline(always)]
    pub fn collect(&mut self) {
        while let Some(completion) = self.engine.next_completion() {
            self.finish_message(completion);
        }
        if self.one_sided.is_busy() {
            self.collect_one_sided();
        }
    }

    #[inline(always)]
    pub fn succeed(&mut self, entry: Entry) {
        self.count(entry.flags, |counts| &mut counts.done);
        self.report(entry);
    }

    #[cold]
    pub fn fail(&mut self, entry: Entry, failure: Failure) {
        self.count(entry.flags, |counts| &mut counts.failed);
        self.report_failure(entry, failure);
    }

    /// Like [`State::succeed`], for what no counter counts.
    #[inline(always)]
    pub fn report(&mut self, mut entry: Entry) {
        if entry.flags & FI_COMPLETION != 0
            && let Some(queue) = self.queue_for(entry.flags)
        {
            entry.flags &= !FI_COMPLETION;
            queue.push(entry);
        }
    }

    /// Like [`State::fail`], for what no counter counts.
    pub fn report_failure(&mut self, mut entry: Entry, failure: Failure) {
        entry.flags &= !FI_COMPLETION;
        if let Some(queue) = self.queue_for(entry.flags) {
            queue.push_failure(entry, failure);
        }
    }

    #[inline(always)]
    fn queue_for(&mut self, flags: u64) -> Option<&mut Entries> {
        let receives = flags & (FI_RECV | FI_MULTI_RECV) != 0;
        self.queues.get_mut(if receives { self.receive.queue } else { self.transmit.queue })
    }

    #[inline(always)]
    fn count(&mut self, flags: u64, which: impl Fn(&mut Counts) -> &mut u64) {
        for &(counter, events) in &self.counted {
            if flags & events != 0 {
                let count = which(&mut self.counters[counter]);
                *count = count.wrapping_add(1);
            }
        }
    }
}

impl AsMut<Engine> for State {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}
