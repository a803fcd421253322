//! The memory in which kernels find the queues and keys: a root, the ports, the queues, the bits of
//! those that have work, and the counters' tallies.

use std::mem::offset_of;

use halyard_hal::Result;
use zerocopy::{FromZeros, IntoBytes};

use super::fleet::{Fleet, Vectors};
use super::plan::Plan;
use crate::buffer::Buffer;
use crate::formats::firmware::SND_DBR;
use crate::formats::kernels::*;

pub struct Image {
    buffer: Buffer,
    shape: Shape,
    /// A copy, since only the host changes them.
    ports: Vec<Port>,
    // Where the later parts start.
    queues: usize,
    busy: usize,
    tallies: usize,
    end: usize,
}

impl Image {
    pub fn new(plan: &Plan, fleet: &Fleet, Vectors(vectors, segments): Vectors) -> Result<Self> {
        let mut ports =
            Vec::from_iter(vectors.iter().map(|&vector| Port { vector, ..Port::new_zeroed() }));
        for (port, rail) in ports[plan.job.rank * fleet.rails.len()..].iter_mut().zip(&fleet.rails)
        {
            port.scratch = Key {
                address: plan.scratch.at(0),
                local: rail.scratch.local_key().into(),
                ..Key::default()
            };
        }
        let queues = size_of::<Root>() + size_of_val(&ports[..]);
        let busy = queues + fleet.seats.len() * size_of::<SendQueue>();
        let tallies = busy + plan.job.contexts * plan.per_context().div_ceil(64) * 8;
        let end = tallies + plan.job.counters * TALLIES * 8;
        let (buffer, shape) = (Buffer::new(plan.gpu, true, end)?, plan.shape(fleet.mode, segments));
        let this = Self { buffer, shape, ports, queues, busy, tallies, end };

        let mut queues = Vec::from_iter(
            (0..fleet.seats.len()).map(|index| this.fresh_queue(plan, fleet, index)),
        );
        for (nic, sender) in fleet.checked.iter().enumerate() {
            let queue = &mut queues[plan.loopback(nic)];
            (queue.reserved, queue.completed, queue.turn) =
                (sender.posted, sender.posted, sender.posted | UNLISTED);
        }
        let root = Root { tallies: this.buffer.for_kernels(tallies), ..Root::new_zeroed() };
        let mut bytes = [root.as_bytes(), this.ports.as_bytes(), queues.as_bytes()].concat();
        bytes.resize(end, 0);
        this.buffer.write(0, &bytes).map(|()| this)
    }

    /// The two words by which kernels find it.
    pub fn state(&self) -> [u64; 2] {
        [self.buffer.for_kernels(0), zerocopy::transmute!(self.shape)]
    }

    /// The queue `index` with nothing ever posted.
    pub fn fresh_queue(&self, plan: &Plan, fleet: &Fleet, index: usize) -> SendQueue {
        let (seat, place) = (&fleet.seats[index], index % plan.per_context());
        let rail = &fleet.rails[seat.nic];
        let (site, work) = (rail.bank.pairs[seat.pair].site, &rail.bank.work.buffer);
        let word = seat.context * plan.per_context().div_ceil(64) + place / 64;
        SendQueue {
            blocks: work.for_kernels(site.blocks),
            record: rail.bank.records.buffer.for_kernels(site.record + SND_DBR as usize * 4),
            doorbell: rail.doorbell(seat.pair),
            number: fleet.number(seat),
            rank: seat.rank.map_or(-1, |rank| rank as i32),
            entry: work.for_kernels(site.entry),
            busy: self.buffer.for_kernels(self.busy + word * 8),
            bit: 1 << (place % 64),
            shape: self.shape,
            turn: UNLISTED,
            ..SendQueue::default()
        }
    }

    /// Shows kernels a window's keys, by chunk, rank and NIC. `copy` is where they find them all.
    pub fn set_keys(&mut self, window: usize, keys: &[Key], copy: u64) -> Result<()> {
        for (index, port) in self.ports.iter_mut().enumerate() {
            port.keys[window] = keys.get(index).copied().unwrap_or_default();
        }
        self.buffer.write(offset_of!(Root, chunks) + window * 8, copy.as_bytes())?;
        self.buffer.write(size_of::<Root>(), self.ports.as_bytes())
    }

    /// Lets `mend` change each queue while no kernel runs. If it returns true, the queue's unfinished
    /// operations are forgotten.
    pub fn mend(&self, mut mend: impl FnMut(usize, &mut SendQueue) -> Result<bool>) -> Result<()> {
        let mut queues =
            vec![SendQueue::default(); (self.busy - self.queues) / size_of::<SendQueue>()];
        let mut words = vec![0u64; (self.end - self.busy) / 8];
        self.buffer.read(self.queues, queues.as_mut_bytes())?;
        self.buffer.read(self.busy, words.as_mut_bytes())?;
        let (busy, tallies) = words.split_at_mut((self.tallies - self.busy) / 8);
        for (index, queue) in queues.iter_mut().enumerate() {
            if mend(index, queue)? {
                busy[(queue.busy - self.buffer.for_kernels(self.busy)) as usize / 8] &= !queue.bit;
                let own =
                    tallies.iter_mut().filter(|tally| **tally >> MARK_BITS == index as u64 + 1);
                own.for_each(|tally| *tally = 0);
            }
        }
        self.buffer.write(self.queues, &[queues.as_bytes(), words.as_bytes()].concat())
    }
}
