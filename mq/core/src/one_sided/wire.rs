//! The bytes on a channel between a context and a service thread.
//!
//! Each request gets one reply, in order, so neither carries a number. A long transfer is a chain
//! of requests of at most [`CHUNK`] bytes. Once one is refused, so is the rest of its chain.

use halyard_cuda::Share;
use halyard_hal::{Card, Error, ErrorKind, Payload, Result};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::action::Action;
use super::atomic::AnyAtomic;
use super::key::Access;
use super::{Atomic, Key, Rights};

/// The longest payload of a request or reply.
pub(super) const CHUNK: usize = 64 << 10;

/// Asks for a [`Welcome`], with the board's descriptor.
pub(super) const HELLO: u8 = 1;
/// Asks for a region's [`Mapping`], with its descriptor.
pub(super) const MAP: u8 = 2;
const PUT: u8 = 3;
const GET: u8 = 4;
const LOAD: u8 = 5;
const ADD: u8 = 6;
const AND: u8 = 7;
const OR: u8 = 8;
const XOR: u8 = 9;
const SWAP: u8 = 10;
const COMPARE_SWAP: u8 = 11;
/// Asks for a region's [`Exposure`].
pub(super) const EXPOSE: u8 = 12;
/// Comes with a [`Greeting`] and gets a bare one back. From then on the channel is the plugins'.
pub(super) const BRIDGE: u8 = 13;
/// Asks for the descriptor that a token of [`halyard_cuda`] stands for.
pub(super) const DESCRIPTOR: u8 = 14;
/// Asks for the [`Shares`] of a region on a GPU.
pub(super) const SHARE: u8 = 15;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Request {
    kind: u8,
    chained: u8,
    unused: [u8; 2],
    /// The bytes that this request touches. Those of a put follow it.
    length: U32,
    key: U64,
    address: U64,
    /// An atomic's value, or the bytes that are left of a transfer, this request's included.
    operand: U64,
    expected: U64,
}

/// A request that makes sense.
#[derive(Clone, Copy, Debug)]
pub(super) enum Task {
    Descriptor(u64),
    Share(u64),
    Hello,
    Map(u64),
    Expose(u64),
    Bridge,
    /// The first so many bytes of the access.
    Put(Access, usize),
    Get(Access, usize),
    Atomic(Access, AnyAtomic),
}

impl Request {
    /// A request that touches no memory.
    pub fn question(kind: u8, key: u64) -> Self {
        Self { kind, key: key.into(), ..Self::new_zeroed() }
    }

    /// The request for the chunk of `action` that starts `offset` bytes into it.
    pub fn chunk(access: Access, action: &Action, offset: usize, chained: bool) -> Self {
        let left = access.length - offset as u64;
        let (kind, operand, expected) = match action {
            Action::Put(_) => (PUT, left, 0),
            Action::Get(_) => (GET, left, 0),
            Action::Atomic(atomic, _) => match atomic.operation {
                Atomic::Load => (LOAD, 0, 0),
                Atomic::Add(value) => (ADD, value, 0),
                Atomic::And(value) => (AND, value, 0),
                Atomic::Or(value) => (OR, value, 0),
                Atomic::Xor(value) => (XOR, value, 0),
                Atomic::Swap(value) => (SWAP, value, 0),
                Atomic::CompareSwap { expected, new } => (COMPARE_SWAP, new, expected),
            },
        };
        Self {
            chained: chained.into(),
            length: (left.min(CHUNK as u64) as u32).into(),
            address: access.address.wrapping_add(offset as u64).into(),
            operand: operand.into(),
            expected: expected.into(),
            ..Self::question(kind, access.key)
        }
    }

    /// Whether it stands or falls with the request before it.
    pub fn is_chained(&self) -> bool {
        self.chained != 0
    }

    pub fn task(&self) -> Option<Task> {
        let (key, address) = (self.key.get(), self.address.get());
        let (length, operand) = (self.length.get() as usize, self.operand.get());
        let access = |length, needs| Access { key, address, length, needs };
        let fits = length <= CHUNK && length as u64 <= operand;
        let operation = match self.kind {
            DESCRIPTOR => return Some(Task::Descriptor(key)),
            SHARE => return Some(Task::Share(key)),
            HELLO => return Some(Task::Hello),
            MAP => return Some(Task::Map(key)),
            EXPOSE => return Some(Task::Expose(key)),
            BRIDGE => return Some(Task::Bridge),
            PUT if fits => return Some(Task::Put(access(operand, Rights::WRITE), length)),
            GET if fits => return Some(Task::Get(access(operand, Rights::READ), length)),
            LOAD => Atomic::Load,
            ADD => Atomic::Add(operand),
            AND => Atomic::And(operand),
            OR => Atomic::Or(operand),
            XOR => Atomic::Xor(operand),
            SWAP => Atomic::Swap(operand),
            COMPARE_SWAP => Atomic::CompareSwap { expected: self.expected.get(), new: operand },
            _ => return None,
        };
        let atomic = AnyAtomic { operation, wide: length == 8 };
        let task = Task::Atomic(access(length as u64, Rights::ATOMIC), atomic);
        (length == atomic.width()).then_some(task)
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Reply {
    /// Zero, or the number of a refusal.
    pub refusal: U32,
    /// The bytes that follow.
    pub length: U32,
    /// The earlier value of an atomic's word.
    pub value: U64,
}

impl Reply {
    pub fn new(refusal: u32, length: usize, value: u64) -> Self {
        Self { refusal: refusal.into(), length: (length as u32).into(), value: value.into() }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Welcome {
    pub canary: U64,
    /// Out of range if the context has no seat on the board.
    pub seat: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Mapping {
    pub key: [u8; Key::PACKED_BYTES],
    /// How far into the file the region begins.
    pub skip: U64,
}

/// The allocations that hold a region, for a local peer. It has none if IPC cannot reach them.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Shares {
    gpu_serial: u64,
    count: u64,
    shares: [Share; Self::MOST],
}

impl Shares {
    const MOST: usize = 512;

    pub fn new(gpu_serial: u64, shares: &[Share]) -> Result<Self> {
        let (mut this, count) =
            (Self { gpu_serial, count: shares.len() as u64, ..Self::new_zeroed() }, shares.len());
        let excess = || {
            Error::new(
                ErrorKind::Limit,
                format_args!("it lies in {count} chunks, and the most is {}", Self::MOST),
            )
        };
        this.shares.get_mut(..count).ok_or_else(excess)?.copy_from_slice(shares);
        Ok(this)
    }

    /// Them, if they are of the region with this serial number.
    pub fn of(&self, gpu_serial: u64) -> &[Share] {
        self.shares
            .get(..self.count as usize)
            .filter(|_| self.gpu_serial == gpu_serial)
            .unwrap_or(&[])
    }
}

/// How the owner's NIC knows a region. It is all zeros if that cannot reach it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Exposure {
    pub key: [u8; Key::PACKED_BYTES],
    pub address: U64,
    pub nic_key: U64,
}

/// A plugin's name and card. It is all zeros if its sender has none to offer.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Greeting {
    name: [u8; 32],
    length: U32,
    card: [u8; Card::MAX_BYTES],
}

impl Greeting {
    pub fn new(name: &str, card: &Card) -> Self {
        let mut this = Self { length: (card.bytes.len() as u32).into(), ..Self::new_zeroed() };
        Payload::from(name.as_bytes()).copy_to(&mut this.name);
        Payload::from(&card.bytes[..]).copy_to(&mut this.card);
        this
    }

    /// The card, if it is from the plugin `name`.
    pub fn card_for(&self, name: &str) -> Option<Card> {
        let bytes = self.card.get(..self.length.get() as usize)?.to_vec();
        let same = self.name == Self::new(name, &Card::default()).name;
        same.then_some(Card { bytes, descriptor: None })
    }
}
