//! Regions, and their keys.

use std::ffi::c_void;

use halyard::one_sided::{AtomicDomain, Domain, Key, Options, Region, Rights};
use halyard::raw::Span;
use halyard_ffi::arguments::{Out, flag, padded, read_optional, required};
use halyard_ffi::handles::{Handle, Handles};
use halyard_ffi::status::{Result, Status, call};

use crate::endpoint::EndpointHandle;

static REGIONS: Handles<Region> = Handles::new("region");

/// `halyard_key`: a packed key, and then zeros that leave it room to grow.
#[repr(C)]
pub struct CKey([u8; 128]);

impl CKey {
    pub fn unpack(&self) -> Result<Key> {
        Ok(Key::unpack(&self.0[..Key::PACKED_BYTES])?)
    }
}

/// `halyard_region_options`.
#[repr(C)]
struct RegionOptions {
    size: usize,
    rights: u64,
    alignment: usize,
    nic_atomics: u64,
}

/// # Safety
/// `options` is null or valid.
unsafe fn read_options(options: *const RegionOptions) -> Result<Options> {
    // SAFETY: the caller's promise.
    let RegionOptions { rights, alignment, nic_atomics, .. } =
        unsafe { read_optional(options, "options") }?;
    let rights = match flag(rights, Rights::all().bits().into())? {
        true => Rights::from_bits_truncate(rights as u8),
        false => Rights::all(),
    };
    let domain = if flag(nic_atomics, 1)? { AtomicDomain::Nic } else { AtomicDomain::Cpu };
    Ok(Options::default().rights(rights).alignment(alignment.max(1)).atomic_domain(domain))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_allocate(
    endpoint: EndpointHandle,
    length: usize,
    options: *const RegionOptions,
    region: Out<'_, Handle>,
    address: Out<'_, *mut u8>,
) -> Status {
    endpoint.call(|endpoint| {
        let (region, address) = (required(region, "region")?, required(address, "address")?);
        // SAFETY: the header's contract.
        let allocated = endpoint.domain().allocate(length, unsafe { read_options(options) }?)?;
        address.write(allocated.span().address());
        region.write(REGIONS.insert(allocated)?);
        Ok(())
    })
}

/// Defines a call that opens the caller's memory by `$open`.
macro_rules! lends {
    ($name:ident, $open:path) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            endpoint: EndpointHandle,
            address: *mut c_void,
            length: usize,
            options: *const RegionOptions,
            region: Out<'_, Handle>,
        ) -> Status {
            // SAFETY: the header's contract.
            endpoint.call(|endpoint| unsafe {
                let (region, span) =
                    (required(region, "region")?, Span::new(address.cast(), length));
                let opened = $open(&endpoint.domain(), span, read_options(options)?)?;
                region.write(REGIONS.insert(opened)?);
                Ok(())
            })
        }
    };
}

lends!(halyard_register, Domain::register);
lends!(halyard_share, Domain::share);

#[unsafe(no_mangle)]
extern "C" fn halyard_deregister(region: Handle) -> Status {
    call(|| REGIONS.remove(region).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_key_of(region: Handle, key: Out<'_, CKey>) -> Status {
    call(|| {
        // SAFETY: the header's contract.
        let packed = unsafe { REGIONS.get(region) }?.key().pack();
        required(key, "key")?.write(CKey(padded(packed)));
        Ok(())
    })
}
