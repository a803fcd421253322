//! Halyard as the libfabric provider `halyard`, for libfabric 1.17 and later.
//!
//! An endpoint is one engine, with a `State` under that engine's lock. Queues, counters, address
//! vectors and registrations reach into the states of the endpoints that they serve, and where they
//! have a lock of their own, they take it first.
//!
//! Every `extern "C"` function trusts its caller to keep libfabric's rules on pointers, buffers and
//! threads; that is the contract behind each `unsafe`.

mod abi;
mod address_vector;
mod atomic;
mod boundary;
mod counter;
mod domain;
mod endpoint;
mod entries;
mod event_queue;
mod info;
mod members;
mod memory;
mod messages;
mod multi_receive;
mod one_sided;
mod queue;
mod rma;
mod state;
mod tagged;
mod untagged;

use std::ffi::{CStr, c_void};
use std::ptr;

use abi::{fi_provider, version};

const NAME: &CStr = c"halyard";

/// libfabric keeps notes of its own in `context`, so this must be writable.
static mut PROVIDER: fi_provider = fi_provider {
    version: version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    // libfabric passes over a provider that is older than the interface which a program asks for.
    fi_version: version(2, 99),
    context: [0; 4],
    name: NAME.as_ptr(),
    getinfo: info::get as _,
    fabric: domain::open_fabric as _,
    cleanup: ptr::null(),
};

const fn number(digits: &str) -> u32 {
    let Ok(number) = u32::from_str_radix(digits, 10) else { panic!("not a version number") };
    number
}

/// What libfabric calls when it has loaded the library.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut c_void {
    (&raw mut PROVIDER).cast()
}
