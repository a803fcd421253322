//! The queue pairs to one peer. A refused transfer stops its pair, so frames have one of their own,
//! and so have the transfers of each end.

use std::mem::MaybeUninit;
use std::sync::Arc;

use halyard_hal::{
    Contact, Error, ErrorKind, Exchange, Flow, Header, Peer, Result, Sink, Transfer,
};
use halyard_rdma::{PortAddress, with_room_to_pin};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::repair::{FRAMES, ORIGIN, PAIRS, Repairs};
use super::ring::Rings;
use super::transfers::Transfers;
use crate::adapter::Adapter;
use crate::bank::{Bank, Recipe};
use crate::request::Place;
use crate::uar::Uar;

const DEPTH: usize = 256;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    numbers: [U32; PAIRS],
    address: U64,
    key: U32,
}

enum State {
    /// Waiting for the peer's greeting.
    Meeting(Exchange),
    /// Waiting to hear that the peer's pairs are connected too.
    Connected(Exchange),
    Open,
    /// The error is kept until it has been reported.
    Broken(Option<Error>),
}

pub struct Link {
    // First, so that the NIC has let go of all memory before any is freed.
    bank: Bank,
    rings: Rings,
    transfers: Transfers,
    repairs: Repairs,
    state: State,
}

impl Link {
    pub fn new(adapter: &Arc<Adapter>, uar: &Arc<Uar>, contact: &Contact) -> Result<Self> {
        let malformed = |_| Error::new(ErrorKind::Protocol, "the peer's mlx5 card is malformed");
        let route = adapter
            .route(&PortAddress::read_from_bytes(&contact.card.bytes).map_err(malformed)?)?;
        let recipe = Recipe { count: PAIRS, depth: DEPTH, ..Recipe::default() };
        let bank = with_room_to_pin(|| Bank::new(adapter, recipe, std::slice::from_ref(uar)))?;
        let (rings, mut exchange) = (Rings::new(adapter, FRAMES)?, Exchange::new(contact)?);
        let numbers = std::array::from_fn(|pair| bank.pairs[pair].number.into());
        let ours = rings.ours();
        let greeting = Greeting { numbers, address: ours.address.into(), key: ours.key.into() };
        exchange.send(greeting.as_bytes())?;
        let (transfers, repairs) = (Transfers::new(ORIGIN), Repairs::new(route));
        Ok(Self { bank, rings, transfers, repairs, state: State::Meeting(exchange) })
    }

    #[inline]
    pub fn send(
        &mut self,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        if !matches!(self.state, State::Open) {
            return false;
        }
        self.rings.send(&self.bank, header, capacity, fill).unwrap_or_else(|error| {
            self.state = State::Broken(Some(error));
            false
        })
    }

    /// # Safety
    /// The local span stays valid until the transfer has ended, or the link is dropped.
    pub unsafe fn start(&mut self, transfer: &Transfer) -> bool {
        // SAFETY: the caller's promise.
        matches!(self.state, State::Open) && unsafe { self.transfers.start(&self.bank, transfer) }
    }

    pub fn is_flushed(&self) -> bool {
        self.rings.is_flushed() || matches!(self.state, State::Broken(_))
    }

    /// `None` if nothing happened.
    #[inline]
    pub fn poll(&mut self, peer: Peer, sink: &mut impl Sink) -> Option<Flow> {
        let result = match self.state {
            State::Open => self.serve(peer, sink),
            State::Broken(None) => Ok(None),
            _ => self.advance(),
        };
        result.unwrap_or_else(|error| {
            self.state = State::Broken(None);
            sink.failed(peer, error);
            Some(Flow::Continue)
        })
    }

    /// Delivers all that has arrived.
    pub fn drain(&mut self, peer: Peer, sink: &mut impl Sink) {
        while let Ok(Some(_)) = self.rings.receive(peer, sink) {}
    }

    #[inline]
    fn serve(&mut self, peer: Peer, sink: &mut impl Sink) -> Result<Option<Flow>> {
        let flow = self.rings.receive(peer, sink)?;
        let busy = self.rings.tend(&self.bank)?
            | self.transfers.poll(&self.bank, peer, sink)
            | self.repairs.tend(&self.bank, &mut self.rings, &mut self.transfers)?;
        Ok(flow.or(busy.then_some(Flow::Continue)))
    }

    #[cold]
    fn advance(&mut self) -> Result<Option<Flow>> {
        self.state = match std::mem::replace(&mut self.state, State::Broken(None)) {
            State::Meeting(mut exchange) => {
                match exchange.receive::<{ size_of::<Greeting>() }>()? {
                    Some(bytes) => {
                        let Greeting { numbers, address, key } = transmute!(bytes);
                        self.repairs.connect(&self.bank, numbers.map(U32::get))?;
                        self.rings.theirs = Place { address: address.get(), key: key.get() };
                        exchange.send(&[1])?;
                        State::Connected(exchange)
                    }
                    None => State::Meeting(exchange),
                }
            }
            State::Connected(mut exchange) => match exchange.receive::<1>()? {
                Some(_) => State::Open,
                None => State::Connected(exchange),
            },
            State::Broken(Some(error)) => return Err(error),
            other => other,
        };
        Ok(matches!(self.state, State::Open).then_some(Flow::Continue))
    }
}
