//! A connection on which we start transfers, between one of our ports and one of a peer's.
//!
//! It is apart from the frames' connection, since a refused key ends the connection that used it.

use std::collections::VecDeque;

use halyard_hal::{Error, ErrorKind, Operation, Result, Transfer, cpu};
use halyard_rdma::Memory;
use halyard_rdma::sys::ibv_wr_opcode::*;
use halyard_rdma::sys::{atomic_t, ibv_send_flags, ibv_send_wr, ibv_sge, rdma_t};

use crate::buffers::{Buffer, MAX_PAYLOAD};
use crate::pairing::Pair;
use crate::queue::{Queue, request};
use crate::station::{Station, Stations};

/// The most chunks under one doorbell.
const BATCH: usize = 8;
const WORD_BYTES: usize = 8;

/// How the device reaches the local bytes of a job.
enum Local {
    Inline,
    Copied(Buffer),
    Pinned(Memory),
}

/// A transfer, or one stripe of it.
pub struct Job {
    /// Its key is that of this lane's port alone.
    pub transfer: Transfer,
    /// What the stripes of one transfer have in common.
    pub stripe_of: Option<u64>,
    /// How another stripe failed.
    pub failure: Option<Error>,
    local: Local,
    /// The bytes for which no request has been posted.
    left: usize,
    /// The number of its last request, once that is posted.
    last: Option<u16>,
}

impl Job {
    fn is_atomic(&self) -> bool {
        !matches!(self.transfer.operation, Operation::Get | Operation::Put)
    }

    fn length(&self) -> usize {
        if self.is_atomic() { WORD_BYTES } else { self.transfer.local.len() }
    }

    /// Takes the next `limit` bytes or fewer, and gives their offset and their local place.
    fn next_chunk(&mut self, limit: usize) -> (u64, ibv_sge) {
        let (offset, length) = (self.length() - self.left, self.left.min(limit));
        self.left -= length;
        let own = |lkey| {
            let addr = (self.transfer.local.address().addr() + offset) as u64;
            ibv_sge { addr, length: length as u32, lkey }
        };
        let entry = match &self.local {
            Local::Inline => own(0),
            Local::Copied(buffer) => buffer.entry(length),
            Local::Pinned(memory) => own(memory.local_key()),
        };
        (offset as u64, entry)
    }

    fn request(&self, offset: u64, entry: &mut ibv_sge) -> ibv_send_wr {
        let Transfer { address, key, operands: [first, second], operation, .. } = self.transfer;
        let (remote_addr, rkey) = (address.wrapping_add(offset), key as u32);
        let (opcode, compare_add, swap) = match operation {
            Operation::Get => (IBV_WR_RDMA_READ, 0, 0),
            Operation::Put => (IBV_WR_RDMA_WRITE, 0, 0),
            Operation::FetchAdd => (IBV_WR_ATOMIC_FETCH_AND_ADD, first, 0),
            _ => (IBV_WR_ATOMIC_CMP_AND_SWP, second, first),
        };
        // To some devices an entry of length zero means two gigabytes.
        let entries = usize::from(entry.length > 0);
        let mut request = request(opcode, &mut std::slice::from_mut(entry)[..entries]);
        if self.is_atomic() {
            request.wr.atomic = atomic_t { remote_addr, compare_add, swap, rkey };
        } else {
            request.wr.rdma = rdma_t { remote_addr, rkey };
        }
        if matches!(self.local, Local::Inline) {
            request.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
        }
        request
    }

    /// Gives back what it holds. The device is done with it.
    pub fn release(&mut self, station: &mut Station) {
        if let Local::Copied(buffer) = std::mem::replace(&mut self.local, Local::Inline) {
            station.pool.give(buffer);
        }
    }
}

pub struct Lane {
    pub queue: Queue,
    pub pair: Pair,
    /// Whether the peer has made its end.
    pub is_open: bool,
    /// In the order of their requests. Only the last may have some still to post.
    pub jobs: VecDeque<Job>,
    max_message: usize,
    /// The gets and atomics among the jobs.
    fetches: usize,
}

impl Lane {
    pub fn new(queue: Queue, pair: Pair, max_message: usize) -> Self {
        Self { queue, pair, is_open: false, jobs: VecDeque::new(), max_message, fetches: 0 }
    }

    #[inline]
    pub fn has_room(&self, station: &Station) -> bool {
        self.is_open
            && self.queue.room(station) > 0
            && self.jobs.back().is_none_or(|it| it.last.is_some())
    }

    /// Makes the local span of `transfer` reachable, unless that has to wait for a buffer.
    ///
    /// # Safety
    /// The span is valid until the job ends, and is the host's memory unless `on_gpu`.
    #[inline]
    pub unsafe fn prepare(
        &self,
        station: &mut Station,
        transfer: Transfer,
        on_gpu: bool,
    ) -> Result<Option<Job>> {
        let (stripe_of, failure) = (None, None);
        let mut job =
            Job { transfer, stripe_of, failure, local: Local::Inline, left: 0, last: None };
        let (span, is_put) = (transfer.local, transfer.operation == Operation::Put);
        job.left = job.length();
        if job.is_atomic() && (on_gpu || !station.has_atomics()) {
            return Err(Error::new(ErrorKind::Unsupported, "the device cannot run this atomic"));
        } else if job.left > MAX_PAYLOAD || (on_gpu && job.left > 0) {
            // SAFETY: the caller's promise.
            job.local = Local::Pinned(unsafe { station.nic.borrow(span, !is_put) }?);
        } else if !is_put || job.left > self.queue.inline {
            // Copying so little costs less than asking whether a registration is still true.
            let Some(buffer) = station.take_buffer(!self.jobs.is_empty()) else { return Ok(None) };
            // SAFETY: the caller's promise, and the buffer is long enough.
            unsafe { cpu::copy(span.address(), buffer.start(), if is_put { job.left } else { 0 }) };
            station.counters.bytes_copied += job.left as u64;
            job.local = Local::Copied(buffer);
        }
        Ok(Some(job))
    }

    /// Takes a job, for which it has room.
    #[inline]
    pub fn start(&mut self, station: &mut Station, job: Job) -> Result<()> {
        let is_get = job.transfer.operation == Operation::Get;
        // Without a fence, a write could change what an earlier read has yet to see.
        let fenced = !is_get && self.fetches > 0;
        self.fetches += usize::from(job.transfer.operation != Operation::Put);
        self.jobs.push_back(job);
        self.post(station, fenced)
    }

    /// Posts as many chunks of the last job as there is room for.
    fn post(&mut self, station: &mut Station, fenced: bool) -> Result<()> {
        let Some(job) = self.jobs.back_mut() else { return Ok(()) };
        while job.last.is_none() && self.queue.room(station) > 0 {
            let chunks =
                job.left.div_ceil(self.max_message).clamp(1, BATCH).min(self.queue.room(station));
            let mut entries = [ibv_sge { addr: 0, length: 0, lkey: 0 }; BATCH];
            let mut entries = entries.iter_mut();
            let mut next = || {
                let entry = entries.next().expect("an entry for each chunk");
                let (offset, place) = job.next_chunk(self.max_message);
                *entry = place;
                let mut request = job.request(offset, entry);
                request.send_flags |= if fenced { ibv_send_flags::IBV_SEND_FENCE.0 } else { 0 };
                request
            };
            // SAFETY: there is room, and the job keeps its memory until it is retired.
            unsafe {
                if chunks == 1 {
                    self.queue.post(station, &mut [next()], true)?;
                } else {
                    self.queue.post(
                        station,
                        &mut Vec::from_iter((0..chunks).map(|_| next())),
                        true,
                    )?;
                }
            }
            job.last = (job.left == 0).then_some(self.queue.stamp.sequence);
        }
        Ok(())
    }

    /// The request with this number has completed. Gives the job that ends with it.
    #[inline]
    pub fn retire(&mut self, station: &mut Station, sequence: u16) -> Option<Job> {
        self.queue.retire(station, sequence);
        let mut job = self.jobs.pop_front_if(|job| job.last == Some(sequence))?;
        let Transfer { local, operation, .. } = job.transfer;
        if operation != Operation::Put {
            self.fetches -= 1;
            if let Local::Copied(buffer) = job.local {
                // SAFETY: the span was lent until now, and the device has filled the buffer.
                unsafe {
                    cpu::copy(buffer.start(), local.address(), local.len().min(job.length()))
                };
            }
        }
        station.counters.bytes_transferred += job.length() as u64;
        job.release(station);
        Some(job)
    }

    /// Goes on with a job that did not fit in the queue.
    #[inline]
    pub fn resume(&mut self, station: &mut Station) -> Result<()> {
        self.post(station, false)
    }

    /// Ends the connection, and gives the jobs that had not finished.
    pub fn close(mut self, stations: &mut Stations) -> VecDeque<Job> {
        self.queue.close(stations);
        self.jobs.iter_mut().for_each(|job| job.release(stations.at(self.pair.ours)));
        self.jobs
    }
}

#[cfg(test)]
mod tests {
    use halyard_hal::Span;

    use super::*;

    /// No device is involved, so the addresses need no memory behind them.
    #[test]
    fn chunks_cover_a_transfer_past_4_gib_exactly() {
        const LIMIT: usize = 1 << 30;
        let (near, far) = (0x7000_0000_0003u64, 0x1234_ffff_fff5);
        for left in [(1 << 31) - 1, (1 << 31) + 1, 1 << 32, (1 << 32) + 1, (9 << 30) + 7] {
            let (local, operation) = (Span::new(near as *const u8, left), Operation::Get);
            let transfer =
                Transfer { ticket: 0, local, address: far, key: 0, operands: [0; 2], operation };
            let (stripe_of, failure) = (None, None);
            let mut job =
                Job { transfer, stripe_of, failure, local: Local::Inline, left, last: None };
            for done in (0..left).step_by(LIMIT) {
                let (offset, mut entry) = job.next_chunk(LIMIT);
                // SAFETY: that is the member which a get sets.
                let remote = unsafe { job.request(offset, &mut entry).wr.rdma.remote_addr };
                assert_eq!([entry.addr, remote], [near, far].map(|start| start + done as u64));
                assert_eq!(entry.length as usize, LIMIT.min(left - done));
            }
            assert_eq!(job.left, 0);
        }
    }
}
