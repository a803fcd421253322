//! The messages of first contact. Each has a fixed size, so none is read with a peer's length.
//!
//! ```text
//! dialler                        acceptor
//!   Opening                ->
//!                          <-    Opening, Challenge    proves the secret
//!   Proof, Hello           ->                          proves the secret
//!                          <-    Reply
//! ```
//!
//! The secret of the address that was dialled never travels. The dialler's own does, in its
//! hello, but only to an acceptor that has proved itself.

use halyard_hal::{Card, Peer};
use siphasher::sip128::SipHasher24;
use zerocopy::byteorder::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Address;

/// Raise it with any change to these messages, to the engine's frames or to a built-in backend's.
pub(super) const VERSION: u32 = 1;
const MAGIC: [u8; 4] = *b"HLYD";
/// What `halyard inspect` sends in place of an opening. The answer is JSON, and then the end.
pub const INQUIRY: &[u8; size_of::<Opening>()] = b"what are you waiting on?";

pub(super) type Nonce = [u8; 16];

/// A string, cut to `N` bytes or padded with zeros.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    pub fn new(text: &str) -> Self {
        Self(padded(text.as_bytes()))
    }

    /// The string, without anything that could disturb a terminal.
    pub fn read(&self) -> String {
        let printable = self.0.iter().filter(|byte| (b' '..=b'~').contains(byte));
        printable.map(|&byte| char::from(byte)).collect()
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

/// The first words of each side. Its layout is the same in every version.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Opening {
    magic: [u8; 4],
    pub version: U32,
    pub nonce: Nonce,
}

impl Opening {
    pub fn new(nonce: Nonce) -> Self {
        Self { magic: MAGIC, version: VERSION.into(), nonce }
    }

    pub fn is_halyard(&self) -> bool {
        self.magic == MAGIC
    }

    pub fn is_inquiry(&self) -> bool {
        self.as_bytes() == INQUIRY
    }
}

/// The end of a connection that a proof comes from, so that none can be echoed back.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Dialler,
    Acceptor,
}

/// Shows knowledge of an address's secret, to the one who chose the nonce.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct Proof([u8; 16]);

impl Proof {
    pub fn new(address: &Address, role: Role, nonce: &Nonce) -> Self {
        let message = [&[role as u8][..], &address.id().to_le_bytes(), nonce].concat();
        Self(SipHasher24::new_with_key(address.secret()).hash(&message).as_bytes())
    }

    pub fn holds(&self, address: &Address, role: Role, nonce: &Nonce) -> bool {
        u128::from_ne_bytes(self.0) == u128::from_ne_bytes(Self::new(address, role, nonce).0)
    }
}

/// Who answered, and what it offers.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Challenge {
    pub id: U64,
    pub proof: Proof,
    /// Names, with commas between them.
    pub backends: Text<256>,
}

/// What each side says of itself.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Introduction {
    /// The number that the speaker has for the listener.
    known_as: U32,
    process: U32,
    host: Text<64>,
    /// The launcher's rank, or empty.
    rank: Text<12>,
    card_length: U16,
    card: [u8; Card::MAX_BYTES],
}

impl Introduction {
    pub fn new(host: &str, rank: Option<u32>) -> Self {
        Self {
            known_as: U32::ZERO,
            process: std::process::id().into(),
            host: Text::new(host),
            rank: Text::new(&rank.map(|rank| rank.to_string()).unwrap_or_default()),
            card_length: U16::ZERO,
            card: [0; Card::MAX_BYTES],
        }
    }

    /// This introduction as made to `peer`.
    pub fn to(&self, peer: Peer, card: &Card) -> Self {
        Self {
            known_as: peer.number().into(),
            card_length: (card.bytes.len() as u16).into(),
            card: padded(&card.bytes),
            ..self.clone()
        }
    }

    /// The speaker's number for us and the bytes of its card, unless either is out of range.
    pub fn checked(&self) -> Option<(Peer, &[u8])> {
        let number =
            Some(self.known_as.get()).filter(|number| (1..Peer::LIMIT).contains(number))?;
        Some((Peer::from_number(number), self.card.get(..self.card_length.get().into())?))
    }

    /// Where the speaker runs, for people to read.
    pub fn whereabouts(&self) -> String {
        let rank = self.rank.read();
        let rank = if rank.is_empty() { rank } else { format!("rank {rank}, ") };
        format!("{rank}pid {} on {}", self.process, self.host.read())
    }
}

/// What the dialler wants. The descriptor of its card travels with it.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    pub purpose: u8,
    pub address: [u8; Address::LENGTH],
    pub backend: Text<32>,
    pub introduction: Introduction,
}

impl Hello {
    /// A link that a backend will carry frames over.
    pub const LINK: u8 = 1;
    /// A side channel, which the acceptor's service thread serves.
    pub const CHANNEL: u8 = 2;
    /// A further connection for a link that exists.
    pub const RAIL: u8 = 3;
}

/// The acceptor's answer. The descriptor of its card travels with it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Reply {
    pub verdict: u8,
    /// Why, if refused.
    pub reason: Text<120>,
    pub introduction: Introduction,
}

impl Reply {
    pub const ACCEPTED: u8 = 1;
    /// Both sides dialled, and the other connection is the one to keep.
    pub const CROSSED: u8 = 2;
    pub const REFUSED: u8 = 3;

    pub fn new(verdict: u8, reason: &str, introduction: Introduction) -> Self {
        Self { verdict, reason: Text::new(reason), introduction }
    }
}
