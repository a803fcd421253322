//! The `self` backend: frames from an endpoint to itself, through a bounded private queue.

use std::mem::MaybeUninit;

use halyard_hal::{
    Card, Contact, Endpoint, Error, ErrorKind, Header, Payload, Peer, Reach, Rest, Result, Sink,
    Span,
};

const MAX_PAYLOAD: usize = 16 << 10;
const MAX_FRAMES: usize = 256;
const MAX_BYTES: usize = 8 * MAX_PAYLOAD;

/// The frames that an endpoint has sent itself since it last polled.
#[derive(Debug, Default)]
pub struct Loopback {
    frames: Vec<(Header, usize)>,
    payloads: Vec<u8>,
    this: Option<Peer>,
}

impl Loopback {
    #[inline(never)]
    fn deliver(&mut self, sink: &mut impl Sink) {
        let mut rest = Payload::from(&self.payloads[..]);
        for (header, length) in self.frames.drain(..) {
            // Looking for more costs nothing here, so a pause is not worth honouring.
            _ = self.this.map(|this| sink.frame(this, header, rest.take(length)));
            rest = rest.skip(length);
        }
        self.payloads.clear();
    }
}

impl Endpoint for Loopback {
    fn card(&self) -> Card {
        Card::default()
    }

    fn attach(&mut self, peer: Peer, contact: Contact) -> Result<Reach> {
        if contact.socket.is_some() {
            return Err(Error::new(ErrorKind::Unreachable, "self reaches no other endpoint"));
        }
        self.this = Some(peer);
        let mut reach = Reach::new(MAX_PAYLOAD, 2 * MAX_PAYLOAD);
        reach.get_limit = usize::MAX;
        Ok(reach)
    }

    fn detach(&mut self, _peer: Peer, sink: &mut impl Sink) {
        self.deliver(sink);
        self.this = None;
    }

    #[inline(never)]
    fn send_with(
        &mut self,
        _peer: Peer,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        let start = self.payloads.len();
        if self.frames.len() == MAX_FRAMES || start + capacity > MAX_BYTES {
            return false;
        }
        self.payloads.reserve(capacity);
        let length = fill(&mut self.payloads.spare_capacity_mut()[..capacity]).min(capacity);
        // SAFETY: the room was reserved, and the bytes only ever leave as a raw `Payload`.
        unsafe { self.payloads.set_len(start + length) };
        self.frames.push((header, length));
        true
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let any = !self.frames.is_empty();
        if any {
            self.deliver(sink);
        }
        any
    }

    unsafe fn get(&mut self, _peer: Peer, local: Span, address: u64) -> Result<()> {
        // SAFETY: the address is one that this endpoint offered itself, for a send still pending.
        unsafe { std::ptr::copy(address as *const u8, local.address(), local.len()) };
        Ok(())
    }

    fn arm(&mut self) -> Rest {
        if self.frames.is_empty() { Rest::UntilWoken } else { Rest::Busy }
    }
}
