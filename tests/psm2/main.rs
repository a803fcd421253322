//! The `psm2` suite: Halyard's libpsm2 beside the real one, and under that one's clients.

mod clients;
mod differential;
mod life;
mod variables;

use std::path::PathBuf;
use std::process::Command;

use halyard_tests::{Report, Run, Scratch, Stats, compile, halyard};

/// Skips the test unless the real library's headers are there, and a placeholder adapter can be.
#[macro_export]
macro_rules! require_psm2 {
    () => {
        if let Some(obstacle) = $crate::obstacle() {
            halyard_tests::skip!("{obstacle}");
        }
    };
}

fn obstacle() -> Option<String> {
    if !std::fs::exists("/usr/include/psm2.h").unwrap() {
        return Some("libpsm2-dev is not installed; it exists only for x86-64".into());
    }
    let namespaces = Command::new("unshare").args(["--map-root-user", "--mount", "true"]).run();
    (!namespaces.status.success()).then(|| format!("no namespaces: {}", namespaces.stderr.trim()))
}

/// Builds a program against the real library, as its users have.
fn program(name: &str) -> PathBuf {
    compile(Command::new("cc"), &format!("tests/psm2/{name}.c"), &["-lpsm2"])
}

/// The start of a command that runs on Halyard's library.
fn on_halyard() -> Command {
    let mut command = halyard();
    command.args(["exec", "--via", "psm2", "--"]).env("HALYARD_TCP_INTERFACES", "lo");
    command
}

fn run(command: &mut Command) -> Report {
    let stats = Scratch::new();
    Report { output: command.env("HALYARD_STATS", &*stats).run(), stats: Stats::read(&stats) }
}
