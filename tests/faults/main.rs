//! The `faults` suite: deaths, containers, limits, corruption, load, and finding a hang.

mod containers;
mod corruption;
mod deaths;
mod guest;
mod hangs;
mod ledger;
mod limits;
mod load;
mod soak;
#[allow(dead_code)]
#[path = "../net/talk.rs"]
mod talk;

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use halyard::Endpoint;
use halyard_tests::{compile, linking};

/// The backends that reach another process on a machine with no NIC.
const BACKENDS: [&str; 2] = ["shm", "tcp"];

/// Opens an endpoint that has `self` and `backends`, and listens only on loopback.
fn open(backends: &str, more: &[(&str, &str)]) -> Endpoint {
    let backends = format!("self,{backends}");
    talk::try_open(&[&[("BACKENDS", &*backends), talk::LOOPBACK[1]], more].concat()).unwrap()
}

/// Builds a program of the C API.
fn c_program(source: &str) -> PathBuf {
    compile(Command::new("cc"), source, &linking("halyard"))
}

static ALL_TO_ALL: LazyLock<PathBuf> = LazyLock::new(|| c_program("tests/faults/all_to_all.c"));
