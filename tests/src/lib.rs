//! What Halyard's test suites share. A helper that fails panics, with all that it saw.

mod compile;
pub mod conformance;
pub mod connectx;
mod cross_memory;
mod footprint;
mod mpi;
mod places;
mod process;
mod random;
mod roles;
mod slurm;
pub mod standin;
mod stats;
pub mod workloads;

use std::io::{self, Write};
use std::thread;

pub use compile::{compile, linking};
pub use cross_memory::ranks_may_attach;
pub use footprint::Footprint;
pub use mpi::{Job, Mpi, Report, Via};
pub use places::{Scratch, cached, halyard, repository, staged, target};
pub use process::{DEADLINE, Output, Run, Running};
pub use random::Random;
pub use roles::{again, in_time, refuse, role};
pub use slurm::slurm_obstacle;
pub use stats::Stats;

/// Ends a test that cannot run here, and says why. `make test` counts it as skipped.
#[macro_export]
macro_rules! skip {
    ($($why:tt)+) => {{
        $crate::report_skip(&format!($($why)+));
        return;
    }};
}

/// Skips the test unless the set-up scripts could install each of these [`Mpi`]s.
#[macro_export]
macro_rules! require {
    ($($mpi:expr),+) => {
        $(if !$mpi.is_installed() {
            $crate::skip!("{} is not installed; see tools/setup", $mpi.name());
        })+
    };
}

#[doc(hidden)]
pub fn report_skip(why: &str) {
    let line = format!("skipped: {}: {why}\n", thread::current().name().unwrap_or("test"));
    // Unlike `eprintln!`, a direct write escapes the harness's capture.
    io::stderr().write_all(line.as_bytes()).unwrap();
}
