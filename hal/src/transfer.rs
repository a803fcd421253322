//! Copies that a backend carries out by itself, between registered memory and a local span.

use crate::Span;

bitflags::bitflags! {
    /// What peers may do to a region.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct Rights: u8 {
        /// Get from it.
        const READ = 1;
        /// Put to it.
        const WRITE = 2;
        /// Run atomics on it, signals included.
        const ATOMIC = 4;
    }
}

/// Memory that a backend has opened to its peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Registration {
    /// What a peer puts in [`Transfer::key`].
    pub key: u64,
    /// The backend's own name for it.
    pub handle: u64,
}

/// What a [`Transfer`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum Operation {
    /// Copies the peer's bytes to the local span.
    Get,
    /// Copies the local span to the peer, and finishes when the bytes have landed.
    Put,
    /// Adds the first operand to a 64-bit word, and stores its former value in the local span,
    /// unless that is empty.
    FetchAdd,
    /// Stores the first operand in a 64-bit word that equals the second, and fetches likewise.
    CompareSwap,
}

/// One operation on memory that a peer has registered.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Transfer {
    /// The caller's name for it, which comes back in [`Sink::finished`](crate::Sink::finished).
    pub ticket: u64,
    /// Our end, of any length. The backend registers it if it needs to.
    pub local: Span,
    /// The other end, as an address in the peer's process.
    pub address: u64,
    /// The peer's [`Registration::key`].
    pub key: u64,
    /// The arguments of an atomic.
    pub operands: [u64; 2],
    /// What to do.
    pub operation: Operation,
}
