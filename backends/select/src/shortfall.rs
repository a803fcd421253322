//! The fall from RDMA to TCP, which is counted, and draws a warning or an error.

use std::fs::DirEntry;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use halyard_config::{Fallback, warn_once};
use halyard_hal::{Error, ErrorKind, Result};

use crate::{Backends, Lane};

/// Why a peer that gets `tcp` does not get RDMA, and what to do then.
pub struct Shortfall {
    reason: String,
    fatal: bool,
    connections: AtomicU64,
}

impl Shortfall {
    /// `None` where `tcp` is what the user wants, or all that the machine has.
    pub(crate) fn of(
        backends: &Backends,
        policy: Fallback,
        on_purpose: bool,
        unusable: &[Error],
    ) -> Option<Self> {
        let mut preferred = backends.lanes().take_while(|&(_, lane)| lane != Lane::Tcp);
        let faulty = unusable.iter().find(|error| error.kind() != ErrorKind::Unsupported);
        // The placeholder adapter of a PSM2 job has no such file.
        let is_real = |device: DirEntry| device.path().join("node_type").exists();
        let has_device = || {
            Path::new("/sys/class/infiniband")
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .any(is_real)
        };
        let fatal = policy == Fallback::Fail;
        let reason = match (preferred.find(|&(_, lane)| backends.is_network(lane)), faulty) {
            _ if policy == Fallback::Allow => return None,
            (Some((name, _)), _) => format!("the peer does not offer {name}"),
            (None, Some(error)) => error.to_string(),
            _ if on_purpose || !(fatal || has_device()) => return None,
            _ => unusable.last().map_or("no RDMA plugin is installed".into(), Error::to_string),
        };
        Some(Self { reason, fatal, connections: AtomicU64::new(0) })
    }

    /// Lets one more connection use `tcp`, or says why none may.
    pub fn tolerate(&self) -> Result<()> {
        let reason = &self.reason;
        if self.fatal {
            let why = format_args!("HALYARD_TCP_FALLBACK=fail rules out tcp, and {reason}");
            return Err(Error::new(ErrorKind::Unreachable, why));
        }
        self.connections.fetch_add(1, Relaxed);
        warn_once!("using tcp in place of RDMA: {reason}. HALYARD_TCP_FALLBACK=allow accepts that");
        Ok(())
    }

    pub(crate) fn connections(&self) -> u64 {
        self.connections.load(Relaxed)
    }
}
