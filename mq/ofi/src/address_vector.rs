//! The address vector: a table from `fi_addr_t` to the engine's peers, whichever type is asked for.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::mem;

use halyard::{Address, Peer};

use crate::abi::*;
use crate::boundary::*;
use crate::domain::{Core, Domain};

type Name = [u8; Address::LENGTH];

#[derive(Default)]
pub struct Addresses {
    open: bool,
    /// By `fi_addr_t`.
    peers: Vec<Option<Peer>>,
    vacant: BTreeSet<usize>,
    /// By peer: the `fi_addr_t` under which it was last inserted.
    sources: Vec<u64>,
}

impl Addresses {
    #[inline(always)]
    pub fn peer(&self, address: u64) -> Result<Peer> {
        self.peers.get(address as usize).copied().flatten().ok_or(Errno(FI_EINVAL))
    }

    #[inline]
    pub fn source(&self, peer: Peer) -> u64 {
        self.sources.get(peer.index()).copied().unwrap_or(FI_ADDR_NOTAVAIL)
    }

    fn insert(&mut self, peer: Peer) -> u64 {
        let index = self.vacant.pop_first().unwrap_or(self.peers.len());
        self.peers.resize(self.peers.len().max(index + 1), None);
        self.sources.resize(self.sources.len().max(peer.index() + 1), FI_ADDR_NOTAVAIL);
        (self.peers[index], self.sources[peer.index()]) = (Some(peer), index as u64);
        index as u64
    }

    /// The engine keeps the peer, since MPIs remove one while their last sends to it are under way.
    fn remove(&mut self, address: u64) -> Result {
        let peer = self.peer(address)?;
        self.peers[address as usize] = None;
        self.vacant.insert(address as usize);
        if self.source(peer) == address {
            self.sources[peer.index()] = FI_ADDR_NOTAVAIL;
        }
        Ok(())
    }
}

#[repr(C)]
pub struct AddressVector {
    head: fid_av,
    pub core: Core,
}

pub extern "C" fn open(
    domain: &Domain,
    attributes: &mut fi_av_attr,
    out: Out<Box<AddressVector>>,
    context: Context,
) -> c_int {
    const CALLS: fi_ops_av = fi_ops_av {
        insert: insert as _,
        remove: remove as _,
        lookup: look_up as _,
        straddr: print as _,
        ..fi_ops_av::refusing::<FI_ENOSYS>()
    };
    status(|| {
        require(attributes.name.is_null(), FI_ENOSYS)?;
        allow(attributes.flags, FI_SYMMETRIC)?;
        require(!mem::replace(&mut domain.core.lock().addresses.open, true), FI_ENOSPC)?;
        if attributes.r#type == 0 {
            attributes.r#type = FI_AV_TABLE;
        }
        let fid = fid { fclass: FI_CLASS_AV, context, ops: &const { closable::<AddressVector>() } };
        let head = fid_av { fid, ops: &CALLS };
        hand_over(AddressVector { head, core: domain.core.clone() }, out)
    })
}

impl Drop for AddressVector {
    fn drop(&mut self) {
        self.core.lock().addresses = Addresses::default();
    }
}

unsafe extern "C" fn insert(
    vector: &AddressVector,
    names: *const Name,
    length: usize,
    addresses: *mut u64,
    flags: u64,
    errors: *mut c_int,
) -> c_int {
    count(|| {
        allow(flags, FI_MORE | FI_SYNC_ERR)?;
        let (mut state, mut inserted) = (vector.core.lock(), 0);
        // SAFETY: there are that many names.
        for (index, name) in unsafe { array(names, length) }.iter().enumerate() {
            let peer = Address::from_bytes(name).and_then(|it| state.engine.add_peer(&it));
            let (address, error) = match peer {
                Ok(peer) => (state.addresses.insert(peer), 0),
                Err(error) => (FI_ADDR_NOTAVAIL, Errno::from(error).0),
            };
            inserted += usize::from(error == 0);
            // SAFETY: each array that was given is as long as the names.
            unsafe {
                if !addresses.is_null() {
                    addresses.add(index).write(address);
                }
                if flags & FI_SYNC_ERR != 0 {
                    errors.add(index).write(error.into());
                }
            }
        }
        Ok(inserted)
    }) as c_int
}

unsafe extern "C" fn remove(
    vector: &AddressVector,
    addresses: *const u64,
    length: usize,
    flags: u64,
) -> c_int {
    status(|| {
        allow(flags, 0)?;
        let mut state = vector.core.lock();
        // SAFETY: there are that many addresses.
        unsafe { array(addresses, length) }.iter().try_for_each(|&it| state.addresses.remove(it))
    })
}

unsafe extern "C" fn look_up(
    vector: &AddressVector,
    address: u64,
    into: *mut u8,
    room: &mut usize,
) -> c_int {
    status(|| {
        let state = vector.core.lock();
        let name = state.engine.address_of(state.addresses.peer(address)?);
        // SAFETY: the buffer has that room. This call may cut a name short.
        _ = unsafe { copy_out(&name.ok_or(Errno(FI_EINVAL))?.to_bytes(), into, room) };
        Ok(())
    })
}

/// Programs log this text, so it leaves out the secret.
unsafe extern "C" fn print(_: Unused, name: &Name, into: *mut u8, room: &mut usize) -> *mut u8 {
    shield((), || {
        let text =
            Address::from_bytes(name).map_or_else(|it| it.to_string(), |it| format!("{it:?}"));
        // SAFETY: the buffer has that room.
        unsafe { copy_text(text.as_bytes(), into, room) };
    });
    into
}
