//! The trait that a backend implements.
//!
//! A backend moves frames to attached peers whole, once, and in order. No method blocks.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::{
    Descriptor, Error, ErrorKind, Header, Payload, Peer, Registration, Result, Rights, Span,
    Transfer,
};

/// What a backend tells each peer at first contact.
#[derive(Clone, Debug, Default)]
pub struct Card {
    /// At most [`Card::MAX_BYTES`], in the backend's own format.
    pub bytes: Vec<u8>,
    /// A descriptor that travels with them, to peers on this machine only.
    pub descriptor: Option<Arc<Descriptor>>,
}

impl Card {
    /// The longest card.
    pub const MAX_BYTES: usize = 256;
}

/// A peer that has proved the secret, handed to the backend that will carry its frames.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Contact {
    /// The peer's card for this backend.
    pub card: Card,
    /// The number by which the peer knows this endpoint.
    pub known_as: Peer,
    /// The nonblocking stream of first contact, now the backend's to read and write. It hangs up
    /// when the peer is gone. An endpoint has none to itself.
    pub socket: Option<Arc<Descriptor>>,
    /// The peer's process, if it is on this machine and visible from our PID namespace.
    pub process: Option<u32>,
}

impl Contact {
    /// One whose process is not known.
    pub fn new(card: Card, known_as: Peer, socket: Option<Arc<Descriptor>>) -> Self {
        Self { card, known_as, socket, process: None }
    }
}

/// What a backend can do for one peer, and the sizes that suit it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[non_exhaustive]
pub struct Reach {
    /// The longest payload of a frame; at least 64.
    pub max_payload: usize,
    /// The longest message worth sending before its receive is known to be posted.
    pub eager_limit: usize,
    /// The shortest piece worth cutting from a message so that both ends copy at once. Where
    /// cutting gains nothing, this is `max_payload`.
    pub min_piece: usize,
    /// The longest message for which one [`Endpoint::get`] beats frames; 0 if there is no `get`.
    pub get_limit: usize,
    /// The operations that [`Endpoint::start`] carries out. With `READ`, long messages go by get.
    pub transfers: Rights,
}

impl Reach {
    /// That of a backend which only moves frames, and gains nothing from cutting them short.
    pub fn new(max_payload: usize, eager_limit: usize) -> Self {
        Self { max_payload, eager_limit, min_piece: max_payload, ..Self::default() }
    }
}

/// Whether a poll should deliver more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Flow {
    /// Go on.
    Continue,
    /// The caller has what it waited for. Looking for more would cost it a cache miss.
    Pause,
}

/// Whether the engine may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Rest {
    /// Yes: [`Endpoint::wait_descriptor`] turns readable when there is work.
    UntilWoken,
    /// Yes, but a wake-up may be missed, so only for a short time.
    Timed,
    /// No: there is work now.
    Busy,
}

/// Where a backend delivers. The engine implements it.
pub trait Sink {
    /// Takes the next frame from `peer`, which need not be attached yet.
    fn frame(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> Flow;

    /// Where the `length` payload bytes of the next frame from `peer` belong, if that is known.
    ///
    /// A backend may receive straight into the span, over several polls, and then pass that
    /// same span to [`Sink::frame`]. The span is valid until then, or until `peer` is detached.
    fn destination(&mut self, _peer: Peer, _header: Header, _length: usize) -> Option<Span> {
        None
    }

    /// The transfer to `peer` that was started with `ticket` has ended.
    fn finished(&mut self, _peer: Peer, _ticket: u64, _result: Result<()>) {}

    /// Nothing more can come from `peer`, for this reason. The engine will detach it.
    fn failed(&mut self, peer: Peer, error: Error);
}

/// One backend's half of an endpoint.
pub trait Endpoint: Send {
    /// What peers need to know to reach this endpoint.
    fn card(&self) -> Card;

    /// Starts carrying frames for `peer`. Only `tcp` gets further contacts for it: one for each rail.
    fn attach(&mut self, peer: Peer, contact: Contact) -> Result<Reach>;

    /// Delivers the frames of `peer` that have arrived, then frees all that it held.
    ///
    /// Its transfers stop touching their spans, and are not reported as finished.
    fn detach(&mut self, peer: Peer, sink: &mut impl Sink);

    /// Sends a frame whose payload `fill` writes, or returns `false` without calling it if there
    /// is no room now. `fill` gets `capacity` bytes and says how many it wrote.
    ///
    /// `capacity` is at most [`Reach::max_payload`]. A fault is reported by a later poll.
    fn send_with(
        &mut self,
        peer: Peer,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool;

    /// Sends a frame, or returns `false` if there is no room now.
    #[inline]
    fn send(&mut self, peer: Peer, header: Header, payload: Payload<'_>) -> bool {
        self.send_with(peer, header, payload.len(), |room| payload.write_to(room))
    }

    /// Delivers a bounded number of frames, and says whether anything happened.
    fn poll(&mut self, sink: &mut impl Sink) -> bool;

    /// Whether every frame accepted for `peer` would still arrive if this process ended now.
    fn flushed(&mut self, _peer: Peer) -> bool {
        true
    }

    /// Copies from `address` in the peer's process into `local`, with no help from the peer.
    ///
    /// # Safety
    /// `local` is writable, and the peer offered that many bytes at `address`.
    unsafe fn get(&mut self, _peer: Peer, _local: Span, _address: u64) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this backend cannot read a peer's memory"))
    }

    /// Lets attached peers start transfers on `span`, as far as `rights` allow.
    ///
    /// # Safety
    /// The span stays valid for those rights until it is deregistered.
    unsafe fn register(&mut self, _span: Span, _rights: Rights) -> Result<Registration> {
        Err(Error::new(ErrorKind::Unsupported, "this backend cannot register memory"))
    }

    /// Ends a registration, whose memory may then be freed. A transfer under way on it may fail.
    ///
    /// Where the settings allow a cache, memory that was only to be read may stay readable.
    fn deregister(&mut self, _registration: Registration) {}

    /// Starts one of [`Reach::transfers`], or returns `false` if there is no room now. A later poll
    /// passes its end to [`Sink::finished`]. Transfers keep no order, and may need the peer to poll.
    ///
    /// # Safety
    /// The local span stays valid until then, or until `peer` is detached.
    unsafe fn start(&mut self, _peer: Peer, _transfer: &Transfer) -> bool {
        false
    }

    /// Asks to be woken by the next frame. The engine polls once more before it sleeps.
    fn arm(&mut self) -> Rest;

    /// Withdraws [`Endpoint::arm`], and clears the wake-ups that it caused.
    fn disarm(&mut self) {}

    /// The descriptor to sleep on, the same for the endpoint's whole life.
    fn wait_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Reports each of the backend's own counters by name.
    fn counters(&self, _report: &mut dyn FnMut(&str, u64)) {}
}
