//! A ring's two ends: one producer, one consumer, and no locked instruction.
//!
//! A slot is ready when its stamp is that of the current lap, so the consumer never writes a slot.
//! It reports its position now and then, and the producer reads that only when out of room.

use std::mem::MaybeUninit;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use halyard_hal::{Header, Payload, Peer, cpu};

use crate::mailbox::{INLINE, Ring, Slot};

/// The longest payload that a consumer fetches before it knows that it has come.
pub const FEW_LINES: usize = 512;
/// From this length, a consumer fetches the next slot before it copies.
const LONG_COPY: usize = 4 << 10;
/// How many slots ahead a producer takes their lines.
const SLOTS_AHEAD: u32 = 8;

/// A position in a ring's slots and in its bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Cursor {
    slot: u32,
    byte: u32,
}

impl Cursor {
    pub fn unpack(word: u64) -> Self {
        // Whatever a peer wrote, payloads start on a line.
        Self { slot: word as u32, byte: (word >> 32) as u32 & !(cpu::LINE as u32 - 1) }
    }

    pub fn pack(self) -> u64 {
        u64::from(self.slot) | u64::from(self.byte) << 32
    }

    /// The stamp that marks this slot as written: 1 on the first lap, then alternating.
    #[inline]
    fn stamp(self, ring: &Ring) -> u64 {
        u64::from(self.slot & ring.shape.slots == 0)
    }
}

/// A slot's first word: the stamp, then kind (8 bits), sender (24) and payload length (24).
#[derive(Clone, Copy)]
pub struct Control(u64);

impl Control {
    #[inline]
    fn new(stamp: u64, kind: u8, sender: Peer, length: usize) -> Self {
        Self(
            stamp | u64::from(kind) << 8 | u64::from(sender.number()) << 16 | (length as u64) << 40,
        )
    }

    #[inline]
    fn kind(self) -> u8 {
        (self.0 >> 8) as u8
    }

    #[inline]
    pub fn sender(self) -> Peer {
        Peer::from_number((self.0 >> 16) as u32 & Peer::LIMIT)
    }

    /// Whether the whole frame lies in its slot.
    #[inline]
    pub fn is_inline(self) -> bool {
        self.length() <= INLINE
    }

    #[inline]
    pub fn length(self) -> usize {
        (self.0 >> 40) as usize
    }
}

/// A cell of the mailbox of a frame's sender or of its receiver, by index.
#[derive(Clone, Copy)]
pub enum Cell {
    OfSender(u8),
    OfReceiver(u8),
}

impl Cell {
    /// What a slot holds in place of a position in the ring's bytes, which is a multiple of a line.
    #[inline]
    fn pack(self) -> u32 {
        match self {
            Self::OfSender(index) => u32::from(index) << 8 | 1,
            Self::OfReceiver(index) => u32::from(index) << 8 | 2,
        }
    }

    #[inline]
    fn unpack(place: u32) -> Option<Self> {
        match place % cpu::LINE as u32 {
            0 => None,
            1 => Some(Self::OfSender((place >> 8) as u8)),
            _ => Some(Self::OfReceiver((place >> 8) as u8)),
        }
    }
}

#[inline]
fn whole_lines(length: usize) -> u32 {
    length.next_multiple_of(cpu::LINE) as u32
}

/// The writing end.
pub struct Producer {
    ring: Ring,
    sender: Peer,
    at: Cursor,
    /// The consumer's position when last read.
    consumed: Cursor,
}

impl Producer {
    /// Writes from `at`, or from where the consumer stands. The caller must own the ring.
    pub fn new(ring: Ring, sender: Peer, at: Option<Cursor>) -> Self {
        let consumed = Cursor::unpack(ring.consumed().load(Acquire));
        Self { ring, sender, at: at.unwrap_or(consumed), consumed }
    }

    pub fn position(&self) -> Cursor {
        self.at
    }

    /// Starts taking the payload line that lies `ahead` bytes on, for writing.
    #[inline]
    pub fn take_line(&self, ahead: usize) {
        cpu::prefetch_for_write(self.ring.bytes(self.at.byte.wrapping_add(ahead as u32)).0);
    }

    /// In a burst of payloads of a few lines, starts taking those of one that is as far ahead as the
    /// slot that is taken.
    #[inline]
    pub fn take_lines_for_more(&self, length: usize) {
        if length <= FEW_LINES {
            let ahead = (SLOTS_AHEAD * whole_lines(length)) as usize;
            (ahead..ahead + length).step_by(cpu::LINE).for_each(|line| self.take_line(line));
        }
    }

    /// Starts taking the next slot, for writing.
    #[inline(always)]
    pub fn take_slot(&self) {
        cpu::prefetch_for_write(self.ring.slot(self.at.slot));
    }

    /// Whether a frame with no payload would fit.
    #[inline(always)]
    pub fn has_slot(&mut self) -> bool {
        self.has_room(|this| this.at.slot.wrapping_sub(this.consumed.slot) < this.ring.shape.slots)
    }

    #[inline(always)]
    fn has_room(&mut self, fits: impl Fn(&Self) -> bool) -> bool {
        fits(self) || (self.read_report() && fits(self))
    }

    /// Reads the consumer's position, and says whether it has changed.
    #[inline(always)]
    pub fn read_report(&mut self) -> bool {
        // Acquire: the consumer has finished reading what we are about to overwrite.
        let consumed = Cursor::unpack(self.ring.consumed().load(Acquire));
        std::mem::replace(&mut self.consumed, consumed) != consumed
    }

    /// Writes a frame whose payload `fill` supplies, or returns `false` if there is no room.
    /// A payload that does not fit in the slot starts on a cache line.
    #[inline(always)]
    pub fn push(
        &mut self,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        if !self.has_slot() {
            return false;
        }
        let ring = self.ring;
        let slot = ring.slot(self.at.slot);
        // Stores leave in order, so in a burst each would otherwise wait its turn for its line.
        cpu::prefetch_for_write(ring.slot(self.at.slot.wrapping_add(SLOTS_AHEAD)));
        let length = if capacity <= INLINE {
            // SAFETY: the slot is ours until it is published, and holds `INLINE` bytes.
            fill(unsafe { slice::from_raw_parts_mut(slot.body.get().cast(), capacity) })
                .min(capacity)
        } else {
            let Some(length) = self.fill_bytes(capacity, fill) else { return false };
            length
        };
        self.publish(slot, header, length);
        true
    }

    /// Writes a frame whose payload, which is too long for a slot, lies in `cell`.
    #[inline]
    pub fn push_cell(&mut self, header: Header, cell: Cell, length: usize) {
        assert!(length > INLINE && self.has_slot(), "a cell is filled only for a frame that fits");
        let ring = self.ring;
        let slot = ring.slot(self.at.slot);
        cpu::prefetch_for_write(ring.slot(self.at.slot.wrapping_add(SLOTS_AHEAD)));
        // SAFETY: the slot is ours until it is published.
        unsafe { slot.body.get().cast::<u32>().write(cell.pack()) };
        self.publish(slot, header, length);
    }

    /// Hands the filled slot to the receiver.
    #[inline(always)]
    fn publish(&mut self, slot: &Slot, header: Header, length: usize) {
        slot.words[0].store(header.words[0], Relaxed);
        slot.words[1].store(header.words[1], Relaxed);
        let control = Control::new(self.at.stamp(&self.ring), header.kind, self.sender, length);
        // Release: a receiver that sees this lap's stamp must also see the payload.
        slot.control.store(control.0, Release);
        self.at.slot = self.at.slot.wrapping_add(1);
    }

    /// Writes a payload into the ring's bytes, and points the current slot at it.
    #[inline(always)]
    fn fill_bytes(
        &mut self,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> Option<usize> {
        assert!(
            capacity <= self.ring.shape.max_payload(),
            "a frame is longer than its ring allows"
        );
        let (_, before_end) = self.ring.bytes(self.at.byte);
        let skipped = if whole_lines(capacity) > before_end { before_end } else { 0 };
        let start = self.at.byte.wrapping_add(skipped);
        let end = start.wrapping_add(whole_lines(capacity));
        if !self.has_room(|this| end.wrapping_sub(this.consumed.byte) <= this.ring.shape.bytes) {
            return None;
        }
        let (bytes, _) = self.ring.bytes(start);
        let body = self.ring.slot(self.at.slot).body.get();
        // SAFETY: the bytes end within the ring, and they and the slot are ours until published.
        unsafe {
            let length = fill(slice::from_raw_parts_mut(bytes.cast(), capacity)).min(capacity);
            if length <= INLINE {
                cpu::copy(bytes, body.cast(), length);
            } else {
                body.cast::<u32>().write(start);
                self.at.byte = start.wrapping_add(whole_lines(length));
            }
            Some(length)
        }
    }
}

/// The next frame of a ring, which has arrived.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub control: Control,
    slot: *const Slot,
}

/// The reading end.
pub struct Consumer {
    ring: Ring,
    at: Cursor,
    reported: Cursor,
    /// Since that report. They take no room, but the producer times reports to tell how far we are.
    read_in_cells: u32,
    likely_length: u32,
}

impl Consumer {
    /// Reads from the position last reported. The caller must be the ring's only reader.
    pub fn new(ring: Ring) -> Self {
        let at = Cursor::unpack(ring.consumed().load(Relaxed));
        Self { ring, at, reported: at, read_in_cells: 0, likely_length: 0 }
    }

    pub fn position(&self) -> Cursor {
        self.at
    }

    #[inline]
    pub fn peek(&self) -> Option<Arrival> {
        let slot = self.ring.slot(self.at.slot);
        let control = Control(slot.control.load(Acquire));
        (control.0 & 1 == self.at.stamp(&self.ring)).then_some(Arrival { control, slot })
    }

    /// If the last payload was a few lines, starts fetching as many where the next would lie. They
    /// then travel beside its slot, not after it.
    #[inline(always)]
    pub fn fetch_likely_payload(&self) {
        for line in 0..self.likely_length / cpu::LINE as u32 {
            cpu::prefetch(self.ring.bytes(self.at.byte.wrapping_add(line * cpu::LINE as u32)).0);
        }
    }

    /// Passes the frame that [`Consumer::peek`] found to `read`, and moves past it. The payload is
    /// `None` if the slot puts it outside the ring, or in a cell that `find_cell` refuses.
    #[inline(always)]
    pub fn pop<T>(
        &mut self,
        Arrival { control, slot }: Arrival,
        find_cell: impl FnOnce(Cell, usize) -> Option<*mut u8>,
        read: impl FnOnce(Header, Option<Payload<'_>>) -> T,
    ) -> T {
        // SAFETY: `peek` made it from a view of a mailbox, whose memory outlasts all that is so made.
        let slot = unsafe { &*slot };
        let words = [slot.words[0].load(Relaxed), slot.words[1].load(Relaxed)];
        let length = control.length();
        let address = if length <= INLINE {
            self.likely_length = 0;
            Some(slot.body.get().cast::<u8>())
        } else {
            self.likely_length = if length <= FEW_LINES { whole_lines(length) } else { 0 };
            if length >= LONG_COPY {
                // Nothing overlaps a string copy, so a miss on the next slot would add to it.
                cpu::prefetch(self.ring.slot(self.at.slot.wrapping_add(1)));
            }
            // SAFETY: the slot is mapped. Volatile, so that the value checked is the value used.
            let start = unsafe { slot.body.get().cast::<u32>().read_volatile() };
            if let Some(cell) = Cell::unpack(start) {
                self.read_in_cells = self.read_in_cells.saturating_add(length as u32);
                find_cell(cell, length)
            } else {
                let (bytes, before_end) = self.ring.bytes(start);
                (length <= before_end as usize).then(|| {
                    self.at.byte = start.wrapping_add(whole_lines(length));
                    bytes
                })
            }
        };
        // SAFETY: `length` bytes from the address lie within the slot, the ring or a cell.
        let payload = address.map(|address| unsafe { Payload::new(address, length) });
        self.at.slot = self.at.slot.wrapping_add(1);
        read(Header { words, kind: control.kind() }, payload)
    }

    /// Reports the position if enough has been read to matter, and says whether it did. What stays
    /// unreported never keeps a frame out of an empty ring.
    #[inline]
    pub fn report_if_due(&mut self) -> bool {
        let due = self.at.slot.wrapping_sub(self.reported.slot) >= self.ring.shape.slots / 4
            || self.at.byte.wrapping_sub(self.reported.byte) >= self.ring.shape.bytes / 8
            || self.read_in_cells >= self.ring.shape.bytes / 8;
        if due {
            self.report();
        }
        due
    }

    pub fn report(&mut self) {
        // Release: our reads of those frames come before the producer overwrites them.
        self.ring.consumed().store(self.at.pack(), Release);
        (self.reported, self.read_in_cells) = (self.at, 0);
    }
}
