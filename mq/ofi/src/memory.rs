//! Memory registration. Memory that peers may reach becomes a region of each of the domain's
//! endpoints, present and future, all under one key.

use std::collections::HashMap;
use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use halyard::one_sided::{self, Options, Region, Rights};
use halyard::raw::Span;
use libc::iovec;

use crate::abi::*;
use crate::boundary::*;
use crate::domain::Domain;

pub const CALLS: fi_ops_mr = fi_ops_mr {
    reg: register as _,
    regv: register_vector as _,
    regattr: register_described as _,
    ..fi_ops_mr::refusing::<FI_ENOSYS>()
};

#[derive(Default)]
pub struct Registry {
    /// By key.
    memory: HashMap<u64, (Span, Options)>,
    endpoints: slab::Slab<Exposed>,
}

/// One endpoint's regions.
struct Exposed {
    /// By key.
    regions: HashMap<u64, Region>,
    domain: one_sided::Domain,
}

impl Exposed {
    fn add(&mut self, key: u64, (span, options): (Span, Options)) -> Result {
        // SAFETY: the program has opened this memory to its peers until it closes the registration.
        self.regions.insert(key, unsafe { self.domain.register(span, options.id(key)) }?);
        Ok(())
    }
}

impl Registry {
    /// Opens the domain's memory through an endpoint, and returns the number to leave by.
    pub fn join(&mut self, domain: one_sided::Domain) -> Result<usize> {
        let mut exposed = Exposed { regions: HashMap::new(), domain };
        self.memory.iter().try_for_each(|(&key, &memory)| exposed.add(key, memory))?;
        Ok(self.endpoints.insert(exposed))
    }

    pub fn leave(&mut self, number: usize) {
        self.endpoints.remove(number);
    }

    fn add(&mut self, key: u64, memory: (Span, Options)) -> Result {
        require(!self.memory.contains_key(&key), FI_ENOKEY)?;
        self.memory.insert(key, memory);
        let added = self.endpoints.iter_mut().try_for_each(|(_, it)| it.add(key, memory));
        added.inspect_err(|_| self.remove(key))
    }

    fn remove(&mut self, key: u64) {
        self.memory.remove(&key);
        self.endpoints.iter_mut().for_each(|(_, exposed)| _ = exposed.regions.remove(&key));
    }
}

#[repr(C)]
struct Registration {
    head: fid_mr,
    /// `None` if peers have no access.
    registry: Option<Arc<Mutex<Registry>>>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(registry) = &self.registry {
            locked(registry).remove(self.head.key);
        }
    }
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
    let attributes = fi_mr_attr {
        mr_iov,
        iov_count,
        access,
        offset,
        requested_key,
        context,
        auth_key_size: 0,
        auth_key: 0,
        iface: FI_HMEM_SYSTEM,
    };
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
        allow(flags, FI_HMEM_DEVICE_ONLY)?;
        let mem_desc = match domain.states_kinds.then_some(attributes.iface) {
            None => UNDESCRIBED,
            Some(FI_HMEM_SYSTEM) => ON_HOST,
            Some(FI_HMEM_CUDA) => ON_GPU,
            Some(_) => return Err(Errno(FI_ENOSYS)),
        };
        require(attributes.iov_count == 1 && attributes.offset == 0, FI_EINVAL)?;
        let key = match domain.registration_mode & (FI_MR_BASIC | FI_MR_PROV_KEY) {
            0 => attributes.requested_key,
            // A keyed hash whose key the system drew at random.
            _ => RandomState::new().hash_one(0),
        };
        let remote = attributes.access & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0;
        if remote {
            // SAFETY: there is one piece.
            let iovec { iov_base, iov_len } = unsafe { *attributes.mr_iov };
            let span = span(iov_base.cast(), iov_len, mem_desc);
            locked(&domain.registry).add(key, (span, options(domain, attributes.access)))?;
        }
        let fid = fid { fclass: FI_CLASS_MR, context: attributes.context, ops: &BASE };
        let registry = remote.then(|| domain.registry.clone());
        hand_over(Registration { head: fid_mr { fid, mem_desc, key }, registry }, out)
    })
}

fn options(domain: &Domain, access: u64) -> Options {
    let mut rights = Rights::empty();
    rights.set(Rights::READ, access & FI_REMOTE_READ != 0);
    rights.set(Rights::WRITE | Rights::ATOMIC, access & FI_REMOTE_WRITE != 0);
    let options = Options::default().rights(rights);
    let by_address = domain.registration_mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) != 0;
    if by_address { options } else { options.zero_based() }
}

/// A region belongs to each of the domain's endpoints from the start, and counts nothing.
extern "C" fn bind(_: Unused, object: &fid, _flags: u64) -> c_int {
    status(|| require(object.fclass == FI_CLASS_EP, FI_ENOSYS))
}

extern "C" fn control(_: Unused, command: c_int, _argument: Unused) -> c_int {
    status(|| require(command == FI_ENABLE, FI_ENOSYS))
}
