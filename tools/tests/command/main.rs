//! The `halyard` command, run as users run it. The `mpi` suite has its tests with real MPIs.

mod bench;
mod config;
mod examples;
mod info;
mod launchers;
mod run;

use std::process::Command;

const HALYARD: &str = env!("CARGO_BIN_EXE_halyard");

/// The command with `arguments`, which spaces separate.
fn halyard(arguments: &str) -> Command {
    let mut command = Command::new(HALYARD);
    command.args(arguments.split_whitespace());
    command
}
