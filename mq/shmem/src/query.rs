//! Questions about the library and about addresses. A wrong PE or address gets "no", not an error.

use std::ffi::c_int;
use std::ptr;

use halyard_hal::Span;

use crate::call::Call;
use crate::constants::{SHMEM_MAJOR_VERSION, SHMEM_MINOR_VERSION};
use crate::segment::Place;

/// `SHMEM_VENDOR_STRING`.
pub const VENDOR: &str = "Halyard";

fn valid(call: Call, pe: c_int) -> Option<usize> {
    usize::try_from(pe).ok().filter(|&pe| pe < call.world().size)
}

/// `shmem_pe_accessible`: whether `pe` runs the same program, as far as its static data shows.
pub fn pe_accessible(call: Call, pe: c_int) -> c_int {
    let segments = &call.world().segments;
    valid(call, pe).is_some_and(|pe| segments.iter().all(|segment| segment.is_at(pe))).into()
}

fn symmetric(call: Call, address: *const u8, pe: c_int) -> Option<(Place, usize)> {
    let found = Place::find(call.world(), address).zip(valid(call, pe));
    found.filter(|&(place, pe)| place.segment.is_at(pe))
}

fn is_constant(call: Call, address: *const u8, pe: c_int) -> bool {
    call.world().is_constant(Span::new(address, 1)) && pe_accessible(call, pe) != 0
}

/// `shmem_addr_accessible`.
pub fn address_accessible(call: Call, address: *const u8, pe: c_int) -> c_int {
    (symmetric(call, address, pe).is_some() || is_constant(call, address, pe)).into()
}

/// `shmem_ptr`.
pub fn pointer(call: Call, address: *const u8, pe: c_int) -> *mut u8 {
    match symmetric(call, address, pe) {
        Some((place, pe)) => place.pointer(call, pe).unwrap_or(ptr::null_mut()),
        None if is_constant(call, address, pe) => address.cast_mut(),
        None => ptr::null_mut(),
    }
}

/// `shmem_info_get_version`.
pub unsafe fn version(call: Call, major: *mut c_int, minor: *mut c_int) {
    // SAFETY: the program's promise.
    unsafe {
        call.store("major", major, SHMEM_MAJOR_VERSION);
        call.store("minor", minor, SHMEM_MINOR_VERSION);
    }
}

/// `shmem_info_get_name`.
pub unsafe fn name(call: Call, name: *mut u8) {
    call.require("name", name);
    // SAFETY: the program's buffer has `SHMEM_MAX_NAME_LEN` bytes.
    unsafe {
        name.copy_from(VENDOR.as_ptr(), VENDOR.len());
        name.add(VENDOR.len()).write(0);
    }
}
