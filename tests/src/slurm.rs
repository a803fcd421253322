//! What tests need to know before they run `tests/shmem/slurm.sh`.

use std::path::Path;
use std::process::Command;

use crate::Run;

/// Why a Slurm cluster cannot be made here, if it cannot.
pub fn slurm_obstacle() -> Option<&'static str> {
    if !Path::new("/usr/sbin/slurmctld").exists() {
        return Some("Slurm is not installed; see tools/setup");
    }
    let isolated =
        Command::new("unshare").args(["--net", "--pid", "-f", "--mount-proc", "true"]).run();
    (!isolated.status.success()).then_some("only root may make the namespaces for a private Slurm")
}
