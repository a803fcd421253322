//! Peers' regions, attached.

use std::ptr::{self, NonNull};

use halyard::Peer;
use halyard::one_sided::Remote;
use halyard_ffi::arguments::{Out, required};
use halyard_ffi::handles::{Handle, Handles};
use halyard_ffi::status::{Result, Status, call, invalid};

use super::context::ContextHandle;
use super::region::CKey;
use crate::endpoint::EndpointHandle;

/// With the endpoint by whose numbers it names its owner.
static REMOTES: Handles<(Remote, EndpointHandle)> = Handles::new("remote");

/// The remote behind `handle`, if contexts of `endpoint` may use it.
///
/// # Safety
/// It is not detached while the reference is in use.
#[inline(always)]
pub unsafe fn remote_of(handle: Handle, endpoint: EndpointHandle) -> Result<&'static Remote> {
    // SAFETY: the caller's promise.
    let (remote, attacher) = unsafe { REMOTES.get(handle) }?;
    if *attacher != endpoint {
        return Err(invalid("the remote and the context belong to different endpoints"));
    }
    Ok(remote)
}

#[unsafe(no_mangle)]
extern "C" fn halyard_attach(
    context: ContextHandle,
    peer: u32,
    key: Option<&CKey>,
    remote: Out<'_, Handle>,
) -> Status {
    context.call(|context, endpoint| {
        let (key, remote) = (required(key, "key")?.unpack()?, required(remote, "remote")?);
        remote.write(REMOTES.insert((context.attach(Peer::from_number(peer), &key)?, endpoint))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_detach(remote: Handle) -> Status {
    call(|| REMOTES.remove(remote).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_remote_memory(
    remote: Handle,
    address: Out<'_, *mut u8>,
    length: Out<'_, usize>,
) -> Status {
    call(|| {
        // SAFETY: the header's contract.
        let (remote, _) = unsafe { REMOTES.get(remote) }?;
        required(address, "address")?
            .write(remote.pointer().map_or(ptr::null_mut(), NonNull::as_ptr));
        required(length, "length")?.write(remote.key().length() as usize);
        Ok(())
    })
}
