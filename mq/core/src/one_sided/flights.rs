//! The operations that a context's NIC is carrying to one peer. They end in the order they began.
//!
//! Each keeps what the served path would need. If the NIC is refused, say for a stale key, none of
//! them takes effect, and the target's service thread does them or says exactly what is wrong.

use std::collections::VecDeque;

use halyard_hal::{Span, Transfer};

use super::Context;
use super::action::Action;
use super::link::Operation;

/// Where the peer's NIC finds a step's bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub address: u64,
    pub key: u64,
}

#[derive(Debug)]
struct Flight {
    operation: Operation,
    /// Whether its signal follows on the NIC. If not, that is served once the data has landed.
    carries_signal: bool,
}

/// What the end of a transfer leads to.
pub(super) enum Landing {
    Nothing,
    Finished(Operation),
    /// What is left of it is for the served path.
    ToServe(Operation),
}

#[derive(Debug, Default)]
pub(super) struct Flights {
    queue: VecDeque<Flight>,
    /// The last one's transfers that the NIC has yet to take.
    pub unstarted: [Option<Transfer>; 2],
    /// How many have left the queue. A flight's number is its transfers' ticket.
    ended: u64,
    /// How many must have, for none to be left that has a source on loan, an atomic, or a signal
    /// to be served.
    loans_end: u64,
    atomics_end: u64,
    signals_end: u64,
    /// Room for the sources of short puts.
    spare: Vec<Vec<u8>>,
}

impl Flights {
    #[inline]
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn last(&self) -> Option<&Operation> {
        self.queue.back().map(|flight| &flight.operation)
    }

    pub fn is_flushed(&self) -> bool {
        self.ended >= self.loans_end.max(self.signals_end)
    }

    pub fn has_atomics(&self) -> bool {
        self.ended < self.atomics_end
    }

    pub fn has_signals_to_serve(&self) -> bool {
        self.ended < self.signals_end
    }

    /// Queues `operation`, whose step is at `place`. The NIC runs its signal if that has one too.
    ///
    /// # Safety
    /// Its local memory is valid as the [`Context`] call that made it demands.
    pub unsafe fn push(&mut self, mut operation: Operation, place: Place, signal: Option<Place>) {
        let (ticket, action) = (self.ended + self.len() as u64, operation.step.1);
        let update = operation.signal.map(|signal| signal.1);
        self.unstarted = [Some((action, place)), update.zip(signal)]
            .map(|step| step.and_then(|(action, place)| transfer(action, place, ticket)));
        if let Action::Put(source) = action {
            if source.len() <= Context::INJECT_LIMIT {
                // SAFETY: the caller's promise.
                let kept = unsafe { operation.keep_source(self.spare.pop().unwrap_or_default()) };
                self.unstarted[0].iter_mut().for_each(|put| put.local = kept);
            } else {
                self.loans_end = ticket + 1;
            }
        }
        let carries_signal = self.unstarted[1].is_some();
        if operation.has_atomic() {
            self.atomics_end = ticket + 1;
        }
        if update.is_some() && !carries_signal {
            self.signals_end = ticket + 1;
        }
        self.queue.push_back(Flight { operation, carries_signal });
    }

    /// Whether `ticket` is that of the oldest, and not of one that was given up.
    pub fn is_due(&self, ticket: u64) -> bool {
        ticket == self.ended && !self.queue.is_empty()
    }

    /// The next transfer of the oldest has succeeded.
    pub fn land(&mut self) -> Landing {
        let Some(Flight { operation, carries_signal }) = self.queue.front_mut() else {
            return Landing::Nothing;
        };
        self.spare.extend(operation.kept.take());
        let signal = operation.signal.take().inspect(|&signal| operation.step = signal);
        if signal.is_some() && *carries_signal {
            return Landing::Nothing;
        }
        self.ended += 1;
        let landing = if signal.is_some() { Landing::ToServe } else { Landing::Finished };
        self.queue.pop_front().map_or(Landing::Nothing, |flight| landing(flight.operation))
    }

    /// Takes them all back.
    pub fn give_up(&mut self) -> impl Iterator<Item = Operation> {
        (self.ended, self.unstarted) = (self.ended + self.len() as u64, [None; 2]);
        self.queue.drain(..).map(|flight| flight.operation)
    }
}

/// `action` as one transfer, if it is one that NICs have.
fn transfer(action: Action, Place { address, key }: Place, ticket: u64) -> Option<Transfer> {
    let (local, (operation, operands)) = match action {
        Action::Put(source) => (source, (halyard_hal::Operation::Put, [0; 2])),
        Action::Get(into) => (into, (halyard_hal::Operation::Get, [0; 2])),
        Action::Atomic(atomic, result) => {
            let length = if result.is_null() { 0 } else { atomic.width() };
            (
                Span::new(result, length).with_kind(halyard_hal::MemoryKind::Host),
                atomic.as_transfer()?,
            )
        }
    };
    Some(Transfer { ticket, local, address, key, operands, operation })
}
