//! What two endpoints tell each other: cards, notes about queues, and keys.
//!
//! A frame is one send. Its immediate word holds the sender's number and the header's kind, and
//! its bytes are the header's words, the sender's [`mark`] and then the payload.

use halyard_hal::{Error, ErrorKind, Header, Peer, Result};
use halyard_rdma::{Port, PortAddress};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

/// The most ports on a card.
pub const MOST_PORTS: usize = 8;
/// The bytes before a frame's payload.
pub const HEADER_BYTES: usize = 24;
/// Where the [`mark`] lies among them.
pub const MARK_OFFSET: usize = 16;

const FORMAT: [u8; 4] = *b"IBV1";

/// The card of an endpoint with these ports.
pub fn card(ports: &[Port]) -> Vec<u8> {
    FORMAT.iter().chain(ports.iter().flat_map(|port| port.address.as_bytes())).copied().collect()
}

/// The ports on a peer's card.
pub fn read_card(card: &[u8]) -> Result<Box<[PortAddress]>> {
    let ports = card.strip_prefix(&FORMAT).and_then(|it| <[PortAddress]>::ref_from_bytes(it).ok());
    let ports = ports.filter(|ports| (1..=MOST_PORTS).contains(&ports.len()));
    ports.map(Box::from).ok_or_else(|| nonsense("card"))
}

#[cold]
pub fn nonsense(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("it sent verbs a malformed {what}"))
}

/// Says whose frame a receive buffer holds before the last packet has come. It is never 0.
#[inline]
pub fn mark(sender: Peer) -> u64 {
    (u64::from(sender.number()) + 1).to_le()
}

/// The bytes before the payload of a frame from the endpoint that its receiver knows as `sender`.
#[inline]
pub fn head(sender: Peer, Header { words: [low, high], .. }: Header) -> [u64; 3] {
    [low.to_le(), high.to_le(), mark(sender)]
}

/// The immediate word of a frame from the endpoint that its receiver knows as `sender`.
#[inline]
pub fn immediate(sender: Peer, kind: u8) -> u32 {
    (sender.number() << 8 | u32::from(kind)).to_be()
}

#[inline]
pub fn read_immediate(word: u32) -> (Peer, u8) {
    (Peer::from_number(u32::from_be(word) >> 8), u32::from_be(word) as u8)
}

/// What one end of a connection must know of the other, beside its port.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct End {
    pub number: U32,
    pub first_packet: U32,
}

/// A step in making a connection. It travels as a frame's header, or on the socket without frames.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Note {
    pub kind: u8,
    /// The ports of a lane, by their places on the cards.
    pub origin_port: u8,
    pub target_port: u8,
    pub unused: u8,
    /// The origin's name for the lane.
    pub serial: U32,
    /// The sender's.
    pub end: End,
}

impl Note {
    /// Gives the sender's end of the connection for frames.
    pub const MEET: u8 = 1;
    /// Says that its sender can receive frames.
    pub const READY: u8 = 2;
    /// Asks for a lane, in place of any earlier one between the same ports.
    pub const OPEN: u8 = 3;
    /// Answers that it is ready.
    pub const OPENED: u8 = 4;
    /// Answers that it cannot be made.
    pub const REFUSED: u8 = 5;

    pub fn header(self) -> Header {
        let words: [[u8; 8]; 2] = transmute!(self);
        Header { words: words.map(u64::from_le_bytes), kind: Header::KINDS }
    }

    pub fn of(header: Header) -> Self {
        transmute!(header.words.map(u64::to_le_bytes))
    }
}

/// The remote keys of some memory, each with the place of its port on the owner's card.
pub type Keys = [Option<(usize, u32)>; 2];

/// From this up, the upper half of a packed key is a port and not a second key.
const ALONE: u32 = 0xffff_ff00;

/// Packs the key of one port, or those of the first two.
pub fn pack_keys((port, first): (usize, u32), second: Option<u32>) -> u64 {
    let upper = second.filter(|&key| key < ALONE).unwrap_or(ALONE + port as u32);
    u64::from(upper) << 32 | u64::from(first)
}

#[inline]
pub fn unpack_keys(packed: u64) -> Keys {
    match ((packed >> 32) as u32, packed as u32) {
        (upper @ ALONE.., key) => [Some(((upper - ALONE) as usize, key)), None],
        (second, first) => [Some((0, first)), Some((1, second))],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_keys_keep_their_ports() {
        assert_eq!(unpack_keys(pack_keys((5, 0), None)), [Some((5, 0)), None]);
        assert_eq!(unpack_keys(pack_keys((0, 7), Some(0))), [Some((0, 7)), Some((1, 0))]);
        assert_eq!(unpack_keys(pack_keys((0, 7), Some(ALONE + 1))), [Some((0, 7)), None]);
    }

    #[test]
    fn card_must_hold_whole_ports() {
        let card = card(&[Port::default(), Port::default()]);
        assert_eq!(read_card(&card).unwrap().len(), 2);
        for wrong in [&card[..4], &card[1..], &card[..card.len() - 1]] {
            assert_eq!(read_card(wrong).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }
}
