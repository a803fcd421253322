//! Memory registration. Only memory that peers may reach becomes a region of the engine.

use std::ffi::c_int;

use halyard::ErrorKind;
use halyard::one_sided::{Options, Region, Rights};
use libc::iovec;

use crate::abi::*;
use crate::boundary::*;
use crate::domain::Domain;

pub const CALLS: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: register as _,
    regv: register_vector as _,
    regattr: register_described as _,
};

#[repr(C)]
struct Registration {
    head: fid_mr,
    region: Option<Region>,
}

unsafe extern "C" fn register(
    domain: &Domain,
    buffer: *mut u8,
    length: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: Out<Box<Registration>>,
    context: Context,
) -> c_int {
    let piece = iovec { iov_base: buffer.cast(), iov_len: length };
    // SAFETY: the program opens this memory to its peers.
    unsafe { register_vector(domain, &piece, 1, access, offset, key, flags, out, context) }
}

unsafe extern "C" fn register_vector(
    domain: &Domain,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Out<Box<Registration>>,
    context: Context,
) -> c_int {
    let attributes = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context };
    // SAFETY: the program opens this memory to its peers.
    unsafe { register_described(domain, &attributes, flags, out) }
}

unsafe extern "C" fn register_described(
    domain: &Domain,
    attributes: &fi_mr_attr,
    flags: u64,
    out: Out<Box<Registration>>,
) -> c_int {
    const BASE: fi_ops =
        fi_ops { bind: bind as _, control: control as _, ..closable::<Registration>() };
    status(|| {
        allow(flags, 0)?;
        require(attributes.iov_count == 1 && attributes.offset == 0, FI_EINVAL)?;
        let remote = attributes.access & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0;
        // SAFETY: the program opens this memory to its peers.
        let region = remote.then(|| unsafe { open_region(domain, attributes) }).transpose()?;
        let key = region.as_ref().map_or(attributes.requested_key, |region| region.key().id());
        let fid = fid { fclass: FI_CLASS_MR, context: attributes.context, ops: &BASE };
        hand_over(Registration { head: fid_mr { fid, mem_desc: 0, key }, region }, out)
    })
}

/// # Safety
/// Peers may use the one piece of `attributes` until the region is dropped.
unsafe fn open_region(domain: &Domain, attributes: &fi_mr_attr) -> Result<Region> {
    let mut options = Options::default().rights(match attributes.access {
        access if access & FI_REMOTE_WRITE == 0 => Rights::READ,
        // Any atomic can read, so they need both rights.
        access if access & FI_REMOTE_READ == 0 => Rights::WRITE,
        _ => Rights::all(),
    });
    if domain.registration_mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) == 0 {
        options = options.zero_based();
    }
    let own_key = domain.registration_mode & (FI_MR_BASIC | FI_MR_PROV_KEY) == 0;
    if own_key {
        options = options.id(attributes.requested_key);
    }
    let regions = domain.core.lock().engine.domain();
    // SAFETY: the caller's promise.
    unsafe { regions.register(span_of(&*attributes.mr_iov), options) }.map_err(|error| {
        if own_key && error.kind() == ErrorKind::Invalid { Errno(FI_ENOKEY) } else { error.into() }
    })
}

/// A region belongs to the domain's one endpoint from the start, and counts nothing.
extern "C" fn bind(_: Unused, object: &fid, _flags: u64) -> c_int {
    status(|| require(object.fclass == FI_CLASS_EP, FI_ENOSYS))
}

extern "C" fn control(_: Unused, command: c_int, _argument: Unused) -> c_int {
    status(|| require(command == FI_ENABLE, FI_ENOSYS))
}
