//! Frames, as RDMA writes into a ring at the peer.
//!
//! A second write says how far the ring is filled, so nothing depends on the order in which the bytes
//! of one write land. The reader writes back how far it has come. A frame that starts near the ring's
//! end runs on into spare bytes there, and so is always in one piece.

use std::mem::MaybeUninit;

use halyard_hal::{Error, ErrorKind, Flow, Header, Payload, Peer, Result, Rights, Sink};
use halyard_rdma::Memory;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::adapter::Adapter;
use crate::bank::Bank;
use crate::buffer::Buffer;
use crate::request::{MAX_BLOCKS, MAX_INLINE, Place, Work};
use crate::sender::Sender;

pub const MAX_PAYLOAD: usize = 16 << 10;
const RING: usize = 128 << 10;
const FRAMES_PER_POLL: usize = 32;

// The layout of a link's memory. The peer writes all before the outbox: four counts, and frames.
const FILLED: usize = 0;
pub const WANTED: usize = 8;
pub const GRANTED: usize = 16;
const FREED: usize = 64;
const INBOX: usize = 128;
const OUTBOX: usize = INBOX + RING + extent(MAX_PAYLOAD);
const END: usize = OUTBOX + RING + extent(MAX_PAYLOAD);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    words: [U64; 2],
    length: U32,
    kind: U32,
}

const HEAD: usize = size_of::<Head>();

const fn extent(payload: usize) -> usize {
    (HEAD + payload).next_multiple_of(32)
}

/// Both directions of a link. The counts are of bytes.
pub struct Rings {
    registration: Memory,
    buffer: Buffer,
    pub theirs: Place,
    sender: Sender,
    sent: u64,
    received: u64,
    /// How much of `received` the peer has been told of.
    returned: u64,
}

impl Rings {
    pub fn new(adapter: &Adapter, pair: usize) -> Result<Self> {
        let buffer = Buffer::new(None, false, END)?;
        // SAFETY: the registration drops before the buffer.
        let registration = unsafe { adapter.nic.register(buffer.span(), Rights::WRITE) }?;
        Ok(Self {
            registration,
            buffer,
            theirs: Place::default(),
            sender: Sender::new(pair),
            sent: 0,
            received: 0,
            returned: 0,
        })
    }

    /// Where the peer writes.
    pub fn ours(&self) -> Place {
        Place { address: self.buffer.at(0), key: self.registration.remote_key() }
    }

    pub fn is_flushed(&self) -> bool {
        self.sender.is_idle()
    }

    #[inline]
    pub fn send(
        &mut self,
        bank: &Bank,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> Result<bool> {
        assert!(capacity <= MAX_PAYLOAD);
        let in_flight = self.sent.wrapping_sub(self.heard(FREED)?);
        if in_flight > (RING - extent(capacity)) as u64
            || !self.sender.has_room(bank, MAX_BLOCKS + 1)
        {
            return Ok(false);
        }
        let offset = self.sent as usize % RING;
        let start = self.buffer.at(OUTBOX + offset) as *mut u8;
        // SAFETY: the outbox has that much room there, and the NIC is done with it.
        let room = unsafe { std::slice::from_raw_parts_mut(start.add(HEAD).cast(), capacity) };
        let length = fill(room).min(capacity);
        let (words, kind) = (header.words.map(U64::new), u32::from(header.kind).into());
        self.buffer.write(
            OUTBOX + offset,
            Head { words, length: (length as u32).into(), kind }.as_bytes(),
        )?;

        let (to, from) = (
            self.theirs.plus(INBOX + offset),
            Place { address: start as u64, key: self.registration.local_key() },
        );
        let frame = match HEAD + length {
            length @ ..=MAX_INLINE => {
                // SAFETY: these bytes were just written.
                Work::Store { to, bytes: unsafe { std::slice::from_raw_parts(start, length) } }
            }
            length => Work::Write { to, from, length },
        };
        self.sender.write(bank, &frame, &[], false)?;
        self.sent += extent(length) as u64;
        self.tell(bank, FILLED, self.sent).map(|()| true)
    }

    /// Delivers some frames. `None` if there were none.
    #[inline]
    pub fn receive(&mut self, peer: Peer, sink: &mut impl Sink) -> Result<Option<Flow>> {
        let (filled, mut flow) = (self.heard(FILLED)?, None);
        for _ in 0..FRAMES_PER_POLL {
            let waiting = filled.wrapping_sub(self.received) as usize;
            if waiting == 0 || flow == Some(Flow::Pause) {
                break;
            }
            let (offset, mut head) = (INBOX + self.received as usize % RING, Head::new_zeroed());
            self.buffer.read(offset, head.as_mut_bytes())?;
            let (length, kind) = (head.length.get() as usize, head.kind.get());
            if length > MAX_PAYLOAD
                || !(extent(length)..=RING).contains(&waiting)
                || kind >= Header::KINDS.into()
            {
                let why =
                    format_args!("a frame of kind {kind} has {length} bytes, of {waiting} written");
                return Err(Error::new(ErrorKind::Protocol, why));
            }
            // SAFETY: the inbox has room for the longest frame at any offset.
            let payload =
                unsafe { Payload::new(self.buffer.at(offset + HEAD) as *const u8, length) };
            let header = Header { words: head.words.map(U64::get), kind: kind as u8 };
            flow = Some(sink.frame(peer, header, payload));
            self.received += extent(length) as u64;
        }
        Ok(flow)
    }

    /// Gives room back to the peer, and reads completions. Says whether there were any.
    #[inline]
    pub fn tend(&mut self, bank: &Bank) -> Result<bool> {
        if self.received - self.returned >= RING as u64 / 4 && self.can_tell(bank) {
            self.returned = self.received;
            self.tell(bank, FREED, self.received)?;
        }
        Ok(!self.sender.is_idle() && self.sender.poll(bank)?)
    }

    /// The latest count that the peer has told of in `word`.
    #[inline]
    pub fn heard(&self, word: usize) -> Result<u64> {
        self.buffer.load(word).map(u64::from_le_bytes)
    }

    #[inline]
    pub fn can_tell(&self, bank: &Bank) -> bool {
        self.sender.has_room(bank, 1)
    }

    #[inline]
    pub fn tell(&mut self, bank: &Bank, word: usize, count: u64) -> Result<()> {
        self.sender
            .post(bank, &Work::Store { to: self.theirs.plus(word), bytes: &count.to_le_bytes() })
    }
}
