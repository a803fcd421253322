//! The frames that engines exchange. Every backend carries the same ones.
//!
//! A message is matched by its first frame, an eager one or an offer, and those travel in send
//! order. All other frames may pass between them.

use halyard_hal::{Header, Payload, Tag};

use super::flow::Throttle;
use crate::slab::Handle;

/// The first frame of a message whose payload follows unasked.
pub const EAGER: u8 = 0;
const MORE: u8 = 1;
const OFFER: u8 = 2;
const FETCH: u8 = 3;
const DATA: u8 = 4;
const DONE: u8 = 5;
const CANCEL: u8 = 6;
const CANCELLED: u8 = 7;
const THROTTLE: u8 = 8;
const GOODBYE: u8 = 9;
const ACTIVE: u8 = 10;
const GPU_OFFER: u8 = 11;
const BORROW: u8 = 12;
const LEND: u8 = 13;
const RETURN: u8 = 14;
const ABORT: u8 = 15;

/// The longest eager message: its length shares the header with its tag.
pub const MAX_EAGER: usize = (1 << (128 - Tag::BITS)) - 1;

/// A message whose payload stays with its sender until a receive has matched it.
#[derive(Clone, Copy)]
pub struct Offer {
    pub length: usize,
    pub send: Handle,
    /// Where the receiver may read the payload in the sender's process, or 0.
    pub address: u64,
    /// The key of the payload, if the backend reads only registered memory.
    pub key: u64,
}

#[derive(Clone, Copy)]
pub enum Frame {
    /// Carries the start of a message of `length` bytes.
    Eager {
        tag: Tag,
        length: usize,
    },
    /// Carries the next bytes of the sender's last eager message.
    More,
    Offer(Tag, Offer),
    /// Asks for the first `length` bytes of an offer. With `confirm`, the sender keeps its buffer
    /// until `Done`, since the receiver may read part of it too.
    Fetch {
        send: Handle,
        receive: Handle,
        length: usize,
        confirm: bool,
    },
    /// Carries fetched bytes.
    Data {
        receive: Handle,
        offset: usize,
    },
    /// The receiver needs no more of an offer.
    Done(Handle),
    /// Asks for an offer back. If it has matched, there is no answer, and it completes as usual.
    Cancel(Handle),
    Cancelled(Handle),
    Throttle(Throttle),
    /// The sender is closing, and will receive nothing more.
    Goodbye,
    /// Carries the next bytes of an active message of `length` bytes.
    Active {
        handler: u32,
        length: usize,
    },
    /// An offer from a GPU to a local peer. It carries all the ways to the payload.
    GpuOffer(Tag),
    /// A `Fetch` of such an offer, from a receiver that has mapped the sender's bounce buffers.
    Borrow {
        send: Handle,
        receive: Handle,
        length: usize,
    },
    /// Like `Data`, but the bytes are in one of those buffers, which is the receiver's until `Return`.
    Lend {
        receive: Handle,
        offset: usize,
        buffer: usize,
        length: usize,
    },
    Return(usize),
    /// No more of what this receive fetched will come, since the sender cannot read its GPU.
    Abort(Handle),
}

/// Up to four words that follow a header in place of a caller's bytes.
pub struct Tail {
    words: [[u8; 8]; 4],
    used: usize,
}

impl Tail {
    fn new<const N: usize>(words: [u64; N]) -> Self {
        let word = |at| words.get(at).map_or([0; 8], |word: &u64| word.to_le_bytes());
        Self { words: std::array::from_fn(word), used: N }
    }

    fn read<const N: usize>(payload: Payload<'_>) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        payload.copy_to(words.as_flattened_mut());
        (payload.len() == N * 8).then(|| words.map(u64::from_le_bytes))
    }

    pub fn payload(&self) -> Payload<'_> {
        self.words[..self.used].as_flattened().into()
    }
}

#[inline(always)]
fn tagged(tag: Tag, length: usize) -> [u64; 2] {
    let bits = tag.bits() | (length as u128) << Tag::BITS;
    [bits as u64, (bits >> 64) as u64]
}

/// The tag and length in an eager frame's header.
#[inline(always)]
pub fn untagged(Header { words: [low, high], .. }: Header) -> (Tag, usize) {
    let bits = u128::from(low) | u128::from(high) << 64;
    (Tag::from_bits(bits), (bits >> Tag::BITS) as usize)
}

impl Frame {
    #[inline(always)]
    pub fn header(self) -> Header {
        let (kind, words) = match self {
            Self::Eager { tag, length } => (EAGER, tagged(tag, length)),
            Self::More => (MORE, [0, 0]),
            Self::Offer(tag, _) => (OFFER, tagged(tag, 0)),
            Self::Fetch { send, receive, .. } => (FETCH, [send.0, receive.0]),
            Self::Data { receive, offset } => (DATA, [receive.0, offset as u64]),
            Self::Done(send) => (DONE, [send.0, 0]),
            Self::Cancel(send) => (CANCEL, [send.0, 0]),
            Self::Cancelled(send) => (CANCELLED, [send.0, 0]),
            Self::Throttle(level) => (THROTTLE, [level as u64, 0]),
            Self::Goodbye => (GOODBYE, [0, 0]),
            Self::Active { handler, length } => (ACTIVE, [handler.into(), length as u64]),
            Self::GpuOffer(tag) => (GPU_OFFER, tagged(tag, 0)),
            Self::Borrow { send, receive, .. } => (BORROW, [send.0, receive.0]),
            Self::Lend { receive, offset, .. } => (LEND, [receive.0, offset as u64]),
            Self::Return(buffer) => (RETURN, [buffer as u64, 0]),
            Self::Abort(receive) => (ABORT, [receive.0, 0]),
        };
        Header { words, kind }
    }

    /// The payload of a frame that carries no caller's bytes.
    #[inline]
    pub fn tail(self) -> Tail {
        match self {
            Self::Offer(_, offer) => {
                Tail::new([offer.length as u64, offer.send.0, offer.address, offer.key])
            }
            Self::Fetch { length, confirm, .. } => Tail::new([length as u64, confirm.into()]),
            Self::Borrow { length, .. } => Tail::new([length as u64]),
            Self::Lend { buffer, length, .. } => Tail::new([buffer as u64, length as u64]),
            _ => Tail::new([]),
        }
    }

    /// `None` if the bytes are no frame.
    #[inline]
    pub fn parse(header: Header, payload: Payload<'_>) -> Option<Self> {
        let [first, second] = header.words;
        let (tag, length) = untagged(header);
        Some(match header.kind {
            EAGER => Self::Eager { tag, length },
            MORE => Self::More,
            OFFER => {
                let [length, send, address, key] = Tail::read(payload)?;
                Self::Offer(
                    tag,
                    Offer { length: length as usize, send: Handle(send), address, key },
                )
            }
            FETCH => {
                let [length, confirm] = Tail::read(payload)?;
                let (send, receive) = (Handle(first), Handle(second));
                Self::Fetch { send, receive, length: length as usize, confirm: confirm != 0 }
            }
            DATA => Self::Data { receive: Handle(first), offset: second as usize },
            DONE => Self::Done(Handle(first)),
            CANCEL => Self::Cancel(Handle(first)),
            CANCELLED => Self::Cancelled(Handle(first)),
            THROTTLE => Self::Throttle(*Throttle::ALL.get(first as usize)?),
            GOODBYE => Self::Goodbye,
            ACTIVE => Self::Active { handler: first.try_into().ok()?, length: second as usize },
            GPU_OFFER => Self::GpuOffer(tag),
            BORROW => {
                let [length] = Tail::read(payload)?.map(|word| word as usize);
                Self::Borrow { send: Handle(first), receive: Handle(second), length }
            }
            LEND => {
                let [buffer, length] = Tail::read(payload)?.map(|word| word as usize);
                Self::Lend { receive: Handle(first), offset: second as usize, buffer, length }
            }
            RETURN => Self::Return(first as usize),
            ABORT => Self::Abort(Handle(first)),
            _ => return None,
        })
    }
}
