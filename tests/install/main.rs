//! The `install` suite: Halyard as a newcomer gets it, builds it and reads about it.

mod aarch64;
mod manual;
mod packages;
mod sources;
mod surface;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use halyard_tests::{Mpi, Output, Run, Scratch, Stats, repository};

/// The limit for a build from nothing.
const BUILD_TIME: Duration = Duration::from_secs(1200);

/// A command whose builds go to `target`, and are as quick as they can be.
fn building(program: impl AsRef<std::ffi::OsStr>, target: &Path) -> Command {
    let mut command = Command::new(program);
    command.env("CARGO_TARGET_DIR", target).env("CARGO_INCREMENTAL", "0").env("PROFILE", "dev");
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
    // What `make test` was told is not meant for these.
    command.env_remove("MAKEFLAGS").env_remove("MAKELEVEL");
    command
}

/// Why this user cannot make the namespaces that hide the checkout or the network, if so.
fn namespace_obstacle() -> Option<String> {
    let trial = Command::new("unshare").args(["--map-root-user", "--mount", "--net", "true"]).run();
    (!trial.status.success())
        .then(|| format!("user namespaces are refused: {}", trial.stderr.trim()))
}

/// Runs an MPI job with the tree at `prefix`, where the checkout cannot be seen.
fn assert_runs_mpi_without_the_checkout(prefix: &Path) {
    let (mpi, scratch) = (Mpi::OpenMpi4, Scratch::new());
    fs::copy(mpi.compile("tools/tour.c"), scratch.join("tour")).unwrap();
    for via in ["pml", "ofi"] {
        let (mut command, stats) = (Command::new("unshare"), Scratch::new());
        command.args(["--map-root-user", "--mount", "sh", "-c"]);
        command.arg(r#"mount -t tmpfs gone "$0" && exec "$@""#).arg(repository(""));
        command.arg(prefix.join("bin/halyard")).args(["exec", "--via", via, "--"]);
        command.arg(mpi.tool("mpiexec")).args(["--oversubscribe", "-n", "2", "./tour"]);
        // Open MPI would take another user's session folder for its own.
        command.current_dir(&*scratch).env("TMPDIR", &*scratch).env("HALYARD_STATS", &*stats);
        mpi.activate(&mut command).run().succeeded();
        Stats::read(&stats).assert_carried("shm", 600);
    }
}

/// Runs a line of shell in `directory`.
fn shell(directory: &Path, line: &str) -> Output {
    Command::new("sh").args(["-c", line]).current_dir(directory).run_within(BUILD_TIME).succeeded()
}
