//! The types that cross between a plugin and its host.
//!
//! A pointer is valid for the call that it is passed to, and a descriptor is only lent. Text is
//! UTF-8 in a [`Payload`]. A function that takes a [`Fault`] returns `false` if it has filled it.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use crate::{
    Card, Descriptor, Error, ErrorKind, Flow, Header, Payload, Peer, Reach, Registration, Rest,
    Result, Rights, Span, Transfer,
};

/// What [`Table::open`] made.
pub(super) type Instance = *mut c_void;

/// The functions of a plugin. Each does what its namesake in [`Endpoint`](crate::Endpoint) does.
///
/// One instance is called by one thread at a time. Different instances may be called at once.
#[allow(missing_docs)]
#[repr(C)]
pub struct Table {
    /// [`Table::VERSION`]. It comes first in every version.
    pub version: u32,
    /// The size of this table in bytes.
    pub size: u32,
    /// Whether it reaches other machines, and so meets its peers over TCP.
    pub network: bool,
    /// Makes an instance, or returns null and fills the fault. With the flag set, it is what
    /// [`Backend::open_one_sided`](super::Backend::open_one_sided) makes.
    pub open: unsafe extern "C" fn(&Host<'_>, bool, &mut Fault) -> Instance,
    pub close: unsafe extern "C" fn(Instance),
    pub card: unsafe extern "C" fn(Instance, &mut RawCard),
    pub attach: unsafe extern "C" fn(Instance, Peer, &RawContact, &mut Reach, &mut Fault) -> bool,
    pub detach: unsafe extern "C" fn(Instance, Peer, &RawSink),
    pub send: unsafe extern "C" fn(Instance, Peer, &Header, Payload<'_>) -> bool,
    pub send_with: unsafe extern "C" fn(Instance, Peer, &Header, usize, Filler) -> bool,
    pub poll: unsafe extern "C" fn(Instance, &RawSink) -> bool,
    pub flushed: unsafe extern "C" fn(Instance, Peer) -> bool,
    pub get: unsafe extern "C" fn(Instance, Peer, &Span, u64, &mut Fault) -> bool,
    pub register:
        unsafe extern "C" fn(Instance, &Span, Rights, &mut Registration, &mut Fault) -> bool,
    pub deregister: unsafe extern "C" fn(Instance, Registration),
    pub start: unsafe extern "C" fn(Instance, Peer, &Transfer) -> bool,
    pub arm: unsafe extern "C" fn(Instance) -> Rest,
    pub disarm: unsafe extern "C" fn(Instance),
    /// Returns -1 for none.
    pub wait_descriptor: unsafe extern "C" fn(Instance) -> c_int,
    pub counters: unsafe extern "C" fn(Instance, Reporter),
}

impl Table {
    /// Changes whenever a type that crosses does. A plugin of another version is not loaded.
    pub const VERSION: u32 = 1;
    /// The name under which a plugin exports its table.
    pub const SYMBOL: &CStr = c"HALYARD_BACKEND";
}

/// What a plugin gets from its host.
#[repr(C)]
pub struct Host<'a> {
    /// The first of `setting_count` settings.
    pub settings: *const Setting<'a>,
    /// How many there are.
    pub setting_count: usize,
    /// Prints a message. Levels run from 0, an error, to 4, a trace. It may be kept for ever.
    pub log: extern "C" fn(u8, Payload<'_>),
    /// Answers questions about GPU memory. It may be kept for ever.
    pub gpu: Option<&'static crate::gpu::Services>,
}

/// One row of `halyard config`.
#[repr(C)]
pub struct Setting<'a> {
    /// The name, with its `HALYARD_`.
    pub name: Payload<'a>,
    /// The value in force, which the host has checked.
    pub value: Payload<'a>,
}

/// A [`Card`].
#[repr(C)]
pub struct RawCard {
    /// The card's bytes, and then anything.
    pub bytes: [u8; Card::MAX_BYTES],
    /// How many are the card's.
    pub length: usize,
    /// -1 for none. A plugin's own stays open for as long as its instance.
    pub descriptor: c_int,
}

impl RawCard {
    /// Lends `card`.
    pub(super) fn of(card: &Card) -> Self {
        let (mut bytes, length) = ([0; _], card.bytes.len().min(Card::MAX_BYTES));
        Payload::from(&card.bytes[..]).copy_to(&mut bytes);
        Self { bytes, length, descriptor: lend(&card.descriptor) }
    }

    /// # Safety
    /// The descriptor is open, or -1.
    pub(super) unsafe fn to_card(&self) -> Result<Card> {
        let bytes = self.bytes[..self.length.min(Card::MAX_BYTES)].to_vec();
        // SAFETY: the caller's promise.
        Ok(Card { bytes, descriptor: unsafe { duplicate(self.descriptor) }? })
    }
}

pub(super) fn lend(descriptor: &Option<Arc<Descriptor>>) -> c_int {
    descriptor.as_ref().map_or(-1, |descriptor| descriptor.as_raw_fd())
}

/// # Safety
/// `lent` is open, or -1.
pub(super) unsafe fn duplicate(lent: c_int) -> Result<Option<Arc<Descriptor>>> {
    // SAFETY: the caller's promise.
    let copy = (lent >= 0).then(|| unsafe { BorrowedFd::borrow_raw(lent) }.try_clone_to_owned());
    let copy = copy.transpose().map_err(|cause| Error::system("copy a descriptor", cause))?;
    Ok(copy.map(|copy| Arc::new(Descriptor::new(copy))))
}

/// A [`Contact`](crate::Contact).
#[repr(C)]
pub struct RawContact {
    /// The peer's card.
    pub card: RawCard,
    /// The number by which the peer knows this endpoint.
    pub known_as: Peer,
    /// -1 for none.
    pub socket: c_int,
    /// 0 if unknown.
    pub process: u32,
}

/// A [`Sink`](crate::Sink). Each function takes `context` first.
#[allow(missing_docs)]
#[repr(C)]
pub struct RawSink {
    pub context: *mut c_void,
    pub frame: unsafe extern "C" fn(*mut c_void, Peer, &Header, Payload<'_>) -> Flow,
    /// Returns whether it has filled the span.
    pub destination: unsafe extern "C" fn(*mut c_void, Peer, &Header, usize, &mut Span) -> bool,
    /// The fault is null after a success.
    pub finished: unsafe extern "C" fn(*mut c_void, Peer, u64, Option<&Fault>),
    pub failed: unsafe extern "C" fn(*mut c_void, Peer, &Fault),
}

/// Writes a payload. It is called at most once.
#[repr(C)]
pub struct Filler {
    /// The first argument of `fill`.
    pub context: *mut c_void,
    /// Takes the room and its length, and says how much it wrote.
    pub fill: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> usize,
}

/// Takes counters.
#[repr(C)]
pub struct Reporter {
    /// The first argument of `report`.
    pub context: *mut c_void,
    /// Takes a name and a value.
    pub report: unsafe extern "C" fn(*mut c_void, Payload<'_>, u64),
}

/// An [`Error`].
#[repr(C)]
pub struct Fault {
    /// The place of the [`ErrorKind`] in its declaration, from 0.
    pub kind: u8,
    /// The message, ended by a zero unless it fills the array.
    pub message: [u8; 1023],
}

impl Fault {
    pub(crate) const BLANK: Self = Self { kind: 0, message: [0; _] };
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let mut fault = Self { kind: error.kind() as u8, ..Self::BLANK };
        Payload::from(error.to_string().as_bytes()).copy_to(&mut fault.message);
        fault
    }
}

impl From<&Fault> for Error {
    fn from(fault: &Fault) -> Self {
        use ErrorKind::*;
        let kinds = [
            Setting,
            Invalid,
            Limit,
            Unreachable,
            PeerLost,
            Protocol,
            Access,
            TimedOut,
            Unsupported,
        ];
        let kind = kinds.into_iter().find(|&kind| kind as u8 == fault.kind).unwrap_or(System);
        let message = fault.message.split(|&byte| byte == 0).next().unwrap_or_default();
        Self::new(kind, String::from_utf8_lossy(message))
    }
}

pub(super) fn text(payload: Payload<'_>) -> String {
    let mut bytes = Vec::new();
    payload.append_to(&mut bytes);
    String::from_utf8_lossy(&bytes).into_owned()
}
