//! Gets, which carry large messages: asked for on the first rail, and answered in pieces on all.
//!
//! A piece says where it belongs, so rails need no order among themselves. It is written from the
//! sender's memory and read into the receiver's, with no buffer between.

use std::collections::{HashMap, VecDeque};

use halyard_hal::{Error, ErrorKind, Flow, Header, Payload, Peer, Result, Sink, Span, Transfer};
use zerocopy::{FromZeros, IntoBytes};

use crate::reader::{Consumer, nonsense};
use crate::wire::{Head, Range};
use crate::writer::Piece;

/// The most gets that may be under way to one peer.
const MOST_GETS: usize = 64;
/// Long enough to hide its head and system calls; short enough to share rails and let frames by.
const PIECE_BYTES: usize = 512 << 10;

/// The memory that peers may read, by key.
pub type Regions = HashMap<u64, Span>;

/// A get of ours.
struct Asked {
    ticket: u64,
    local: Span,
    /// Bytes that no piece has claimed yet. With `unlanded`, it keeps a peer that repeats a piece
    /// from finishing the get while another rail still writes to `local`.
    unclaimed: usize,
    unlanded: usize,
    refused: bool,
}

/// A get of the peer's.
struct Owed {
    ticket: u64,
    key: u64,
    /// `None` if what is left is to be refused.
    bytes: Option<Span>,
    length: u64,
    offset: u64,
}

/// The gets between this endpoint and one peer.
#[derive(Default)]
pub struct Transfers {
    asked: Vec<Asked>,
    owed: VecDeque<Owed>,
}

impl Transfers {
    pub fn is_asking(&self) -> bool {
        !self.asked.is_empty()
    }

    pub fn is_owing(&self) -> bool {
        !self.owed.is_empty()
    }

    /// Refuses what is still owed from the region with this key.
    pub fn withdraw(&mut self, key: u64) {
        self.owed.iter_mut().filter(|owed| owed.key == key).for_each(|owed| owed.bytes = None);
    }

    /// The request for `transfer`, unless too many are under way.
    pub fn ask(&mut self, transfer: &Transfer) -> Option<(Head, Range)> {
        let &Transfer { ticket, local, address, key, .. } = transfer;
        let range = Range { address: address.into(), length: (local.len() as u64).into() };
        (self.asked.len() < MOST_GETS).then(|| {
            let (unclaimed, unlanded) = (local.len(), local.len());
            self.asked.push(Asked { ticket, local, unclaimed, unlanded, refused: false });
            (Head::new(Head::GET, [ticket, key], size_of::<Range>()), range)
        })
    }

    /// The next frame of our answers.
    pub fn next_piece(&mut self) -> Option<Piece> {
        let &mut Owed { ticket, key, bytes, length, ref mut offset } = self.owed.front_mut()?;
        let (head, bytes, covered) = match bytes.map(|it| it.part(*offset as usize, PIECE_BYTES)) {
            Some(bytes) => {
                (Head::new(Head::PIECE, [ticket, *offset], bytes.len()), bytes, bytes.len() as u64)
            }
            None => (
                Head::new(Head::REFUSAL, [ticket, length - *offset], 0),
                Span::of(&[]),
                length - *offset,
            ),
        };
        *offset += covered;
        self.owed.pop_front_if(|owed| owed.offset == length);
        Some(Piece { head, bytes, key })
    }

    fn owe(
        &mut self,
        [ticket, key]: [u64; 2],
        payload: Payload<'_>,
        regions: &Regions,
    ) -> Result<()> {
        if payload.len() != size_of::<Range>() || self.owed.len() == MOST_GETS {
            return Err(nonsense("a malformed get, or too many"));
        }
        let mut range = Range::new_zeroed();
        payload.copy_to(range.as_mut_bytes());
        let bytes = regions.get(&key).and_then(|region| {
            let offset = range.address.get().wrapping_sub(region.address() as u64);
            within(*region, offset, range.length.get() as usize)
        });
        self.owed.push_back(Owed { ticket, key, bytes, length: range.length.get(), offset: 0 });
        Ok(())
    }

    fn find(&self, ticket: u64) -> Result<usize> {
        let index = self.asked.iter().position(|asked| asked.ticket == ticket);
        index.ok_or_else(|| nonsense("an answer to no get"))
    }

    /// Where the `length` bytes at `offset` of a get belong.
    fn claim(&mut self, ticket: u64, offset: u64, length: usize) -> Result<Span> {
        let index = self.find(ticket)?;
        let asked = &mut self.asked[index];
        let place = within(asked.local, offset, length).filter(|_| length <= asked.unclaimed);
        place
            .inspect(|_| asked.unclaimed -= length)
            .ok_or_else(|| nonsense("a piece outside its get"))
    }

    /// Counts claimed bytes as landed or refused, and gives the result if they were the last.
    fn settle(&mut self, ticket: u64, length: usize, refused: bool) -> Result<Option<Result<()>>> {
        let index = self.find(ticket)?;
        let asked = &mut self.asked[index];
        asked.unlanded =
            asked.unlanded.checked_sub(length).ok_or_else(|| nonsense("a late piece"))?;
        asked.refused |= refused;
        Ok((asked.unlanded == 0).then(|| match self.asked.remove(index) {
            Asked { refused: false, .. } => Ok(()),
            Asked { local, .. } => {
                let why = format_args!(
                    "cannot get {} bytes: no key of the peer covers them",
                    local.len()
                );
                Err(Error::new(ErrorKind::Access, why))
            }
        }))
    }
}

/// The `length` bytes at `offset`, if they all lie in `span`.
fn within(span: Span, offset: u64, length: usize) -> Option<Span> {
    let part = span.part(offset as usize, length);
    (offset <= span.len() as u64 && part.len() == length).then_some(part)
}

/// Sorts one peer's frames into the engine's and our own.
pub struct Delivery<'a, S> {
    peer: Peer,
    sink: &'a mut S,
    pub transfers: &'a mut Transfers,
    regions: &'a Regions,
    /// Whether the engine has what it waited for.
    pub paused: bool,
    /// Whether the sender's kernel may be waiting for us to acknowledge.
    pub holding: bool,
}

impl<'a, S> Delivery<'a, S> {
    #[inline]
    pub fn new(
        peer: Peer,
        sink: &'a mut S,
        transfers: &'a mut Transfers,
        regions: &'a Regions,
    ) -> Self {
        Self { peer, sink, transfers, regions, paused: false, holding: false }
    }
}

impl<S: Sink> Consumer for Delivery<'_, S> {
    #[inline]
    fn begin(&mut self, head: &Head, cut: bool) -> Result<Option<Span>> {
        let (header, length) = (head.header(), head.length());
        self.holding = head.holding != 0;
        match head.kind {
            ..Header::KINDS if cut => {
                let place = self.sink.destination(self.peer, header, length);
                Ok(place.filter(|place| place.len() == length))
            }
            ..Header::KINDS | Head::GET | Head::REFUSAL => Ok(None),
            Head::PIECE => self.transfers.claim(header.words[0], header.words[1], length).map(Some),
            kind => Err(nonsense(format_args!("a frame of kind {kind}"))),
        }
    }

    #[inline]
    fn finish(&mut self, head: &Head, payload: Payload<'_>) -> Result<()> {
        let header = head.header();
        let [ticket, unsent] = header.words;
        self.holding = head.holding != 0;
        let result = match head.kind {
            Head::GET => return self.transfers.owe(header.words, payload, self.regions),
            Head::PIECE => self.transfers.settle(ticket, payload.len(), false)?,
            Head::REFUSAL => {
                self.transfers.claim(ticket, 0, unsent as usize)?;
                self.transfers.settle(ticket, unsent as usize, true)?
            }
            _ => {
                self.paused |= self.sink.frame(self.peer, header, payload) == Flow::Pause;
                None
            }
        };
        if let Some(result) = result {
            self.sink.finished(self.peer, ticket, result);
        }
        Ok(())
    }
}
