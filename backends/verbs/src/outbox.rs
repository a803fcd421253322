//! The frames on their way to one peer. Each is one work request, posted before `send` returns.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::slice;

use halyard_hal::{Header, Payload, Peer, Result};
use halyard_rdma::sys::ibv_wr_opcode::{IBV_WR_RDMA_WRITE, IBV_WR_SEND_WITH_IMM};
use halyard_rdma::sys::{ibv_send_flags, ibv_sge};

use crate::buffers::{Buffer, MAX_PAYLOAD};
use crate::queue::{DEPTH, Queue, request};
use crate::station::{Station, Stations};
use crate::wire::{HEADER_BYTES, head, immediate};

/// One inline frame in this many asks for a completion.
const SIGNAL_EVERY: u16 = DEPTH / 4;

pub struct Outbox {
    pub queue: Queue,
    /// Whether the peer can receive, and nothing has failed.
    pub is_open: bool,
    known_as: Peer,
    /// The buffers that the device may be reading, each with its request's number.
    lent: VecDeque<(u16, Buffer)>,
}

impl Outbox {
    pub fn new(queue: Queue, known_as: Peer) -> Self {
        Self { queue, is_open: false, known_as, lent: VecDeque::new() }
    }

    #[inline]
    pub fn has_room(&self, station: &Station) -> bool {
        self.is_open && self.queue.room(station) > 0
    }

    /// Sends a frame, for which the queue has room, unless no buffer is free.
    #[inline]
    pub fn send(
        &mut self,
        station: &mut Station,
        header: Header,
        payload: Payload<'_>,
    ) -> Result<bool> {
        if HEADER_BYTES + payload.len() > self.queue.inline {
            return self.send_with(station, header, payload.len(), |room| payload.write_to(room));
        }
        let words = head(self.known_as, header);
        let entry = |start: *const u8, length: usize| ibv_sge {
            addr: start as u64,
            length: length as u32,
            lkey: 0,
        };
        let mut entries =
            [entry(words.as_ptr().cast(), HEADER_BYTES), entry(payload.address(), payload.len())];
        let entries = &mut entries[..1 + usize::from(!payload.is_empty())];
        // SAFETY: inline bytes are copied within the call.
        unsafe { self.post(station, header.kind, entries, true) }.map(|()| true)
    }

    /// Like [`Outbox::send`], with a payload that `fill` writes.
    pub fn send_with(
        &mut self,
        station: &mut Station,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> Result<bool> {
        let Some(buffer) = station.take_buffer(!self.lent.is_empty()) else { return Ok(false) };
        let capacity = capacity.min(MAX_PAYLOAD);
        // SAFETY: the buffer is aligned, ours alone, and has room for a header and that payload.
        let room = unsafe {
            buffer.start().cast::<[u64; 3]>().write(head(self.known_as, header));
            slice::from_raw_parts_mut(buffer.start().add(HEADER_BYTES).cast(), capacity)
        };
        let length = fill(room).min(capacity);
        let inline = HEADER_BYTES + length <= self.queue.inline;
        // SAFETY: the buffer is kept for as long as the device may read it.
        let posted = unsafe {
            self.post(station, header.kind, &mut [buffer.entry(HEADER_BYTES + length)], inline)
        };
        station.counters.bytes_copied += length as u64;
        if inline {
            station.pool.give(buffer);
        } else {
            self.lent.push_back((self.queue.stamp.sequence, buffer));
        }
        posted.map(|()| true)
    }

    #[inline]
    unsafe fn post(
        &mut self,
        station: &mut Station,
        kind: u8,
        entries: &mut [ibv_sge],
        inline: bool,
    ) -> Result<()> {
        let mut send = request(IBV_WR_SEND_WITH_IMM, entries);
        send.imm_data_invalidated_rkey_union.imm_data = immediate(self.known_as, kind);
        send.send_flags = if inline { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
        station.counters.frames_inline += u64::from(inline);
        // A buffer must come back even if this peer is never sent to again.
        let signal =
            !inline || self.queue.unsignalled() + 1 >= SIGNAL_EVERY || station.budget.is_tight();
        // SAFETY: the caller's promise.
        unsafe { self.queue.post(station, &mut [send], signal) }
    }

    /// Whether the peer's device has taken every frame. If not, it sees to it that we shall know.
    pub fn flush(&mut self, station: &mut Station) -> Result<bool> {
        if self.queue.unsignalled() > 0 && self.has_room(station) {
            // SAFETY: a write of nothing touches no memory, and needs no key.
            unsafe { self.queue.post(station, &mut [request(IBV_WR_RDMA_WRITE, &mut [])], true) }?;
        }
        Ok(self.queue.under_way() == 0)
    }

    #[inline]
    pub fn retire(&mut self, station: &mut Station, sequence: u16) {
        self.queue.retire(station, sequence);
        if let Some((_, buffer)) = self.lent.pop_front_if(|lent| lent.0 == sequence) {
            station.pool.give(buffer);
        }
    }

    pub fn close(self, stations: &mut Stations) {
        let port = self.queue.port;
        self.queue.close(stations);
        self.lent.into_iter().for_each(|(_, buffer)| stations.at(port).pool.give(buffer));
    }
}
