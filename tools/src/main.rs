//! The `halyard` command. Each subcommand is a module with its `Arguments` and a `main`.

mod adapter;
mod bench;
mod config;
mod env;
mod exec;
mod gpus;
mod info;
mod inspect;
mod kernels;
mod mpi;
mod output;
mod route;
mod run;
mod selftest;
mod traffic;

use std::process::ExitCode;

use clap::Parser;
use nix::sys::signal::{SigHandler, Signal, signal};

/// Runs MPI programs on Halyard, and shows how it is set up and how fast it is.
#[derive(Parser)]
#[command(name = "halyard", version)]
enum Command {
    /// Run an MPI launcher with the settings that make its MPI use Halyard
    Exec(exec::Arguments),
    /// Print those settings, for job scripts, srun and module files
    Env(env::Arguments),
    /// Start local ranks of a Halyard or OpenSHMEM program
    Run(run::Arguments),
    /// Say which backends work here, and how each sends a message of each size
    Info(info::Arguments),
    /// Show what live processes wait for, or merge the stall reports in a directory
    Inspect(inspect::Arguments),
    /// Try each way of using a ConnectX on this machine, and print a report
    Selftest(selftest::Arguments),
    /// List every setting with its value, origin and help
    Config(config::Arguments),
    /// Measure latency, rate and bandwidth between two ranks
    ///
    /// Alone, it starts two pinned local ranks. Under mpirun or srun, it measures the two that it is given.
    Bench(bench::Arguments),
    /// Run a program where it sees the Omni-Path adapter that PSM2's clients look for
    WithAdapter(adapter::Arguments),
}

fn main() -> ExitCode {
    // Rust ignores the first, which would make `halyard config | head` complain. A parent may
    // ignore the second, and then no child's end or status would reach us.
    for kind in [Signal::SIGPIPE, Signal::SIGCHLD] {
        // SAFETY: the default action is not a handler.
        let _ = unsafe { signal(kind, SigHandler::SigDfl) };
    }
    let outcome = match Command::parse() {
        Command::Exec(arguments) => exec::main(arguments),
        Command::Env(arguments) => env::main(arguments),
        Command::Run(arguments) => run::main(arguments),
        Command::Info(arguments) => info::main(arguments),
        Command::Inspect(arguments) => inspect::main(arguments),
        Command::Selftest(arguments) => selftest::main(arguments),
        Command::Config(arguments) => config::main(arguments),
        Command::Bench(arguments) => bench::main(arguments),
        Command::WithAdapter(arguments) => adapter::main(arguments),
    };
    outcome.unwrap_or_else(|error| {
        output::remark(format_args!("halyard: {error:#}"));
        ExitCode::FAILURE
    })
}
