//! Runs programs on the model of a ConnectX, which `tests/mlx5/model/model.h` describes.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::places::target;
use crate::{Scratch, Stats};

/// The directory with its libibverbs and libmlx5.
pub fn libraries() -> PathBuf {
    let directory = target("connectx");
    assert!(directory.exists(), "{} is missing: run `make connectx`", directory.display());
    directory
}

/// A network of its own, on which each process finds an adapter.
#[derive(Debug)]
pub struct Fabric {
    wires: Scratch,
    switches: String,
}

impl Fabric {
    /// `switches` are the model's, such as `roce,devices=2`.
    pub fn new(switches: &str) -> Self {
        Self { wires: Scratch::new(), switches: switches.into() }
    }

    /// The environment that puts a process on it.
    pub fn variables(&self) -> [(&str, OsString); 4] {
        [
            ("LD_LIBRARY_PATH", libraries().into()),
            ("CONNECTX_FABRIC", self.wires.as_os_str().into()),
            // On a loaded machine the model can be slower than any adapter.
            ("HALYARD_MLX5_CHECK_TIMEOUT", "100s".into()),
            ("CONNECTX", self.switches.clone().into()),
        ]
    }

    /// One of the model's totals, such as `requests`, over the processes that have ended.
    pub fn count(&self, name: &str) -> u64 {
        Stats::read(&self.wires).sum(&format!("/{name}"))
    }
}
