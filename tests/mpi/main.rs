//! The `mpi` suite: unmodified MPIs, and C programs, over the installed tree.

mod capi;
mod clients;
mod exec;
mod pml;
mod provider;

use std::path::Path;
use std::process::Command;

use halyard_tests::Run;

/// Settings under which local ranks talk by TCP, whatever interfaces and firewall the machine has.
const OVER_TCP: [(&str, &str); 2] =
    [("HALYARD_BACKENDS", "self,tcp"), ("HALYARD_TCP_INTERFACES", "lo")];

/// What a shared library exports, one name to a line.
fn exported_symbols(library: &Path) -> String {
    let mut list = Command::new("nm");
    list.args(["--dynamic", "--defined-only", "--format=just-symbols"]).arg(library);
    list.run().succeeded().stdout
}
