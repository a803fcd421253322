//! The `halyard` command, run as users run it. The `mpi` suite has its tests with real MPIs.

mod bench;
mod config;
mod examples;
mod info;
mod launchers;
mod run;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use halyard_tests::{Run, Scratch};
use nix::unistd::{dup2_stderr, pipe};

const HALYARD: &str = env!("CARGO_BIN_EXE_halyard");

/// The command with `arguments`, which spaces separate.
fn halyard(arguments: &str) -> Command {
    let mut command = Command::new(HALYARD);
    command.args(arguments.split_whitespace());
    command
}

/// Makes the standard error of `command` a pipe whose reader has gone, as after `2>&1 | head`.
fn with_unread_stderr(command: &mut Command) -> &mut Command {
    // SAFETY: plain system calls.
    unsafe {
        command.pre_exec(|| pipe().and_then(|ends| dup2_stderr(ends.1)).map_err(io::Error::from))
    }
}

#[test]
fn output_to_a_full_disk_is_an_error_and_no_panic() {
    for arguments in ["config", "info --json", "bench --sizes 8 --milliseconds 1"] {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("\"$0\" {arguments} >/dev/full"), HALYARD]);
        let output = shell.run().failed_with("halyard: cannot write to standard output: No space");
        assert_eq!(output.status.code(), Some(1), "{output}");
    }
}

#[test]
fn inspect_says_how_to_name_a_directory_that_is_called_by_a_job_s_number() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.join("87654321")).unwrap();
    halyard("inspect 87654321").current_dir(&*scratch).run().failed_with("give ./87654321");
}
