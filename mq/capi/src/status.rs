//! The texts that the library gives of errors and of itself.

use std::ffi::c_char;

use halyard_ffi::status::{describe, last_error};

#[unsafe(no_mangle)]
extern "C" fn halyard_status_string(status: u32) -> *const c_char {
    describe(status)
}

#[unsafe(no_mangle)]
extern "C" fn halyard_last_error() -> *const c_char {
    last_error()
}

#[unsafe(no_mangle)]
extern "C" fn halyard_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
