//! The routes, and the host's side of those on which kernels drive a NIC themselves.
//!
//! A communicator has one queued route, for all that is not direct: a NIC's if that opened on every
//! rank, and the proxy otherwise. So a NIC's route must reach every rank, the caller's own too.

use halyard::{Error, ErrorKind, Result, Settings};
use halyard_hal::plugin::queues::{ExportedQueues, Job};

use crate::ranks::Ranks;

/// A NIC's open route. It is dropped after the last kernel has ended, and before any window is freed.
pub type Nic = ExportedQueues;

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

/// Collective. The `mlx5` route, if it is `allowed` and opens on every rank.
pub fn open_nic(
    settings: &Settings,
    job: Job,
    gpu: Option<usize>,
    ranks: &Ranks,
    allowed: u32,
) -> Result<Option<Nic>> {
    if allowed & Route::Mlx5 as u32 == 0 {
        return Ok(None);
    }
    let all = |mine: &[u8]| ranks.all_gather(mine);
    match ranks.agree(halyard_select::open_queues(Route::Mlx5.name(), settings, job, gpu, &all)) {
        Ok(nic) => return Ok(Some(nic)),
        Err(error) if allowed & Route::Proxy as u32 == 0 => return Err(error),
        // The machine has no such NIC.
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            halyard_config::info!("kernels cannot use mlx5: {error}");
        }
        Err(error) => {
            halyard_config::warn_once!("kernels use the proxy, which is slower than mlx5: {error}");
        }
    }
    Ok(None)
}
