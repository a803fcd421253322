//! Builds the programs of this folder for CPU threads, and runs them. `harness.cuh` has their options.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use halyard_tests::{Output, Run, Scratch, Stats, compile, staged};

/// How many cases each program runs unless it is told which.
pub const OPERATIONS: usize = 9;
pub const FAULTS: usize = 4;

/// The flags that find the staged headers and library.
pub fn library_flags() -> [String; 4] {
    let (include, lib) = (staged("include"), staged("lib"));
    let (include, lib) = (include.display(), lib.display());
    [
        format!("-I{include}"),
        format!("-L{lib}"),
        format!("-Wl,-rpath,{lib}"),
        "-lhalyard_device".into(),
    ]
}

/// Builds `tests/device/NAME.cu`, once.
pub fn built(name: &'static str) -> PathBuf {
    static BUILT: LazyLock<Mutex<HashMap<&str, PathBuf>>> = LazyLock::new(Mutex::default);
    let build =
        || compile(Command::new("c++"), &format!("tests/device/{name}.cu"), &library_flags());
    BUILT.lock().unwrap().entry(name).or_insert_with(build).clone()
}

/// The program `name` with these words as its arguments, on `routes`.
pub fn program(name: &'static str, routes: &str, arguments: &str) -> Command {
    let mut command = Command::new(built(name));
    command.args(arguments.split(' ')).env("HALYARD_DEVICE_ROUTES", routes);
    command
}

/// Runs a program in which each of `ranks` ranks must pass `cases` cases with no warning.
#[track_caller]
pub fn pass(command: &mut Command, ranks: usize, cases: usize) -> Stats {
    let scratch = Scratch::new();
    let output: Output = command.env("HALYARD_STATS", &*scratch).run().succeeded();
    let passed = output.stdout.lines().filter(|line| line.contains(" passed ")).count();
    assert!(passed == ranks * cases && !output.complaints().contains("halyard warn"), "{output}");
    Stats::read(&scratch)
}
