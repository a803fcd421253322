//! Fault injection as a wrapper: a backend that often has no room, or has nothing to say yet.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use halyard_hal::{
    Card, Contact, Endpoint, Header, Payload, Peer, Reach, Registration, Rest, Result, Rights,
    Sink, Span, Transfer,
};

use super::Fixture;

/// An [`Endpoint`], or the [`Fixture`] that makes such, with a third of its sends and polls refused.
pub struct Stalling<T> {
    inner: T,
    seed: u64,
}

impl<T> Stalling<T> {
    /// Wraps `inner`.
    pub fn around(inner: T) -> Self {
        Self { inner, seed: 1 }
    }

    fn proceeds(&mut self) -> bool {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        !(self.seed >> 33).is_multiple_of(3)
    }
}

impl<F: Fixture> Fixture for Stalling<F> {
    type Endpoint = Stalling<F::Endpoint>;

    fn open(&self) -> Self::Endpoint {
        Stalling::around(self.inner.open())
    }

    fn sockets(&self) -> Option<[OwnedFd; 2]> {
        self.inner.sockets()
    }
}

impl<E: Endpoint> Endpoint for Stalling<E> {
    fn card(&self) -> Card {
        self.inner.card()
    }

    fn attach(&mut self, peer: Peer, contact: Contact) -> Result<Reach> {
        self.inner.attach(peer, contact)
    }

    fn detach(&mut self, peer: Peer, sink: &mut impl Sink) {
        self.inner.detach(peer, sink);
    }

    fn send_with(
        &mut self,
        peer: Peer,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        self.proceeds() && self.inner.send_with(peer, header, capacity, fill)
    }

    fn send(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> bool {
        self.proceeds() && self.inner.send(peer, header, payload)
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.proceeds() && self.inner.poll(sink)
    }

    fn flushed(&mut self, peer: Peer) -> bool {
        self.inner.flushed(peer)
    }

    unsafe fn get(&mut self, peer: Peer, local: Span, address: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.get(peer, local, address) }
    }

    unsafe fn register(&mut self, span: Span, rights: Rights) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.register(span, rights) }
    }

    fn deregister(&mut self, registration: Registration) {
        self.inner.deregister(registration);
    }

    unsafe fn start(&mut self, peer: Peer, transfer: &Transfer) -> bool {
        // SAFETY: the caller's promise.
        self.proceeds() && unsafe { self.inner.start(peer, transfer) }
    }

    fn arm(&mut self) -> Rest {
        self.inner.arm()
    }

    fn disarm(&mut self) {
        self.inner.disarm();
    }

    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inner.wait_descriptor()
    }
}
