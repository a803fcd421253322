//! The host's side of a route on which kernels drive a NIC themselves.
//!
//! A communicator has one queued route, for all that is not direct: a NIC's if that opened on every
//! rank, and the proxy otherwise. So a NIC's route must reach every rank, the caller's own too.

use halyard_config::Settings;
use halyard_hal::{Result, Span};

/// Gives this rank's bytes to all ranks, and returns what each gave. Every rank must call it
/// equally often, so one that has failed says so in its bytes.
pub type AllGather<'a> = &'a dyn Fn(&[u8]) -> Result<Vec<Vec<u8>>>;

/// What a route is opened with.
pub struct Setup<'a> {
    /// The communicator's settings.
    pub settings: &'a Settings,
    /// The ordinal of the GPU, or `None` if CPU threads post.
    pub gpu: Option<usize>,
    /// This rank.
    pub rank: usize,
    /// How many ranks there are.
    pub ranks: usize,
    /// How many contexts each has.
    pub contexts: usize,
    /// Windows are numbered below this.
    pub windows: usize,
    /// The way to the other ranks.
    pub all_gather: AllGather<'a>,
}

/// An open route. It is dropped after the last kernel has ended, and before any window is freed.
///
/// The GPU's context is current in every call. Kernels may be running during all but the drop.
pub trait Nic: Send {
    /// What kernels find in the handle's `route_state` and `route_word`.
    fn state(&self) -> [u64; 2];

    /// Registers this rank's part of a window, and returns what peers need to reach it.
    /// The span's kind is `Host` if it is host memory.
    fn register(&mut self, window: usize, memory: Span) -> Result<Vec<u8>>;

    /// Takes what `register` returned on each rank. A window that is only local gets no such call.
    fn attach(&mut self, window: usize, keys: &[Vec<u8>]) -> Result<()>;

    /// Undoes `register`. The number may be used again.
    fn deregister(&mut self, window: usize);

    /// What the `seen` word of a fault with the status `Failed` means.
    fn explain(&self, seen: u64) -> String;

    /// Forgets reported failures, as far as the hardware allows. No kernel is running.
    fn recover(&mut self) -> Result<()>;
}
