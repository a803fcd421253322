//! The routes, and the host's side of those on which kernels drive a NIC themselves.
//!
//! A communicator has one queued route, for all that is not direct: a NIC's if that opened on every
//! rank, and the proxy otherwise. So a NIC's route must reach every rank, the caller's own too.

use halyard::raw::Span;
use halyard::{Error, ErrorKind, Result, Settings};

use crate::ranks::Ranks;

/// The NICs' routes, best first.
const NICS: &[(Route, Open)] = &[];

/// It fails as `Unsupported`, which earns no warning, if the machine has no such NIC.
type Open = fn(&Setup<'_>) -> Result<Box<dyn Nic>>;

/// How kernels reach a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[non_exhaustive]
pub enum Route {
    /// Loads, stores and atomics on its mapped memory.
    Direct = 1,
    /// Commands in a ring, which a host thread carries out over any backend.
    Proxy = 2,
    /// Work requests that kernels write for a ConnectX.
    Mlx5 = 4,
}

impl Route {
    const ALL: [Self; 3] = [Self::Direct, Self::Mlx5, Self::Proxy];

    /// Its word in `HALYARD_DEVICE_ROUTES`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Proxy => "proxy",
            Self::Mlx5 => "mlx5",
        }
    }
}

/// The routes that `settings` allow, as a mask.
pub fn allowed(settings: &Settings) -> Result<u32> {
    settings.device_routes.iter().try_fold(0, |mask, word| {
        let route = Route::ALL.into_iter().find(|route| route.name().eq_ignore_ascii_case(word));
        route.map(|route| mask | route as u32).ok_or_else(|| {
            let names = Route::ALL.map(Route::name).join(", ");
            let message = format!("HALYARD_DEVICE_ROUTES: no route {word:?}. Available: {names}");
            Error::new(ErrorKind::Setting, message)
        })
    })
}

/// Collective. The best NIC's route in `allowed` that opens on every rank.
pub fn open_nic(
    setup: &Setup<'_>,
    ranks: &Ranks,
    allowed: u32,
) -> Result<Option<(Route, Box<dyn Nic>)>> {
    for &(route, open) in NICS.iter().filter(|(route, _)| allowed & *route as u32 != 0) {
        match ranks.agree(open(setup)) {
            Ok(nic) => return Ok(Some((route, nic))),
            Err(error) if allowed & Route::Proxy as u32 == 0 => return Err(error),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                halyard_config::info!("kernels cannot use {}: {error}", route.name());
            }
            Err(error) => halyard_config::warn_once!(
                "kernels use the proxy, which is slower than {}: {error}",
                route.name()
            ),
        }
    }
    Ok(None)
}

/// Gives this rank's bytes to all ranks, and returns what each gave. Every rank must call it
/// equally often, so one that has failed says so in its bytes.
pub type AllGather<'a> = &'a dyn Fn(&[u8]) -> Result<Vec<Vec<u8>>>;

/// What a route is opened with.
#[allow(dead_code, reason = "each route reads what it needs")]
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
