//! The shared receive queue, into which the frames of all peers of a port arrive.
//!
//! When it is empty, senders' devices wait and try again, so no credits are needed.

use std::{array, mem, ptr};

use halyard_hal::{Peer, Result};
use halyard_rdma::sys::*;
use halyard_rdma::{Nic, Owned, check};

use crate::buffers::{BUFFER_BYTES, Block, Buffer};
use crate::calls::Calls;
use crate::completions::{Channel, Completions};
use crate::wire::{MARK_OFFSET, mark};

/// How many buffers go back to the device under one doorbell.
const REFILL: usize = 16;

pub struct Inbox {
    pub queue: Owned<ibv_srq>,
    pub completions: Completions,
    block: Block,
    buffers: u64,
    /// The buffers that have been read, and not yet posted again.
    spent: Vec<u64>,
}

impl Inbox {
    pub fn new(calls: &Calls, nic: &Nic, channel: &Channel, buffers: usize) -> Result<Self> {
        let limits = nic.limits();
        let buffers = buffers.min(limits.max_srq_wr.min(limits.max_cqe) as usize);
        let block = Block::new(nic, buffers)?;
        // A device may never free the entry of a buffer that is reclaimed.
        let max_wr = (2 * buffers as u32).min(limits.max_srq_wr as u32);
        let attr = ibv_srq_attr { max_wr, max_sge: 1, srq_limit: 0 };
        let mut wish = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: a station drops its device last.
        let queue = unsafe {
            let made = (calls.ibv_create_srq)(nic.protection_domain(), &mut wish);
            Owned::new(made, calls.ibv_destroy_srq, "make a shared receive queue")?
        };
        let completions = Completions::new(nic, channel, buffers)?;
        let buffers = buffers as u64;
        let mut this = Self { queue, completions, block, buffers, spent: (0..buffers).collect() };
        this.refill().map(|()| this)
    }

    /// The buffer that `completion` is for. It may be read until the next [`Inbox::refill`].
    #[inline]
    pub fn take(&mut self, completion: &ibv_wc) -> Buffer {
        self.spend(completion.wr_id);
        self.block.buffer(completion.wr_id as usize)
    }

    /// Takes back the buffers that hold a frame of `peer` and will never have a completion, and
    /// says how many. Its queue pair is destroyed, and every completion has been taken since.
    #[cold]
    pub fn reclaim(&mut self, peer: Peer) -> u64 {
        let before = self.spent.len();
        for number in 0..self.buffers {
            // SAFETY: the word is in the block. Other peers' frames may be landing there.
            if unsafe { self.mark_of(number).read_volatile() } == mark(peer) {
                self.spend(number);
            }
        }
        (self.spent.len() - before) as u64
    }

    #[inline]
    fn spend(&mut self, number: u64) {
        // SAFETY: the word is in the block, and the device is done with the buffer.
        unsafe { self.mark_of(number).write(0) };
        self.spent.push(number);
    }

    #[inline]
    fn mark_of(&self, number: u64) -> *mut u64 {
        self.block.buffer(number as usize).start().wrapping_add(MARK_OFFSET).cast()
    }

    /// Posts the spent buffers again, in whole batches.
    #[inline]
    pub fn refill(&mut self) -> Result<()> {
        while let Some(&numbers) = self.spent.last_chunk::<REFILL>() {
            self.post(numbers)?;
            self.spent.truncate(self.spent.len() - REFILL);
        }
        Ok(())
    }

    fn post(&self, numbers: [u64; REFILL]) -> Result<()> {
        let mut entries = numbers.map(|it| self.block.buffer(it as usize).entry(BUFFER_BYTES));
        // SAFETY: zeroes are a valid request.
        let mut requests: [ibv_recv_wr; REFILL] = array::from_fn(|_| unsafe { mem::zeroed() });
        let mut first = ptr::null_mut();
        for ((request, entry), wr_id) in requests.iter_mut().zip(&mut entries).zip(numbers) {
            *request = ibv_recv_wr { wr_id, next: first, sg_list: entry, num_sge: 1 };
            first = request;
        }
        // SAFETY: the chain outlives the call, and its buffers outlive the queue.
        let status = unsafe { ibv_post_srq_recv(self.queue.as_ptr(), first, &mut ptr::null_mut()) };
        check(status, "post receive buffers")
    }
}
