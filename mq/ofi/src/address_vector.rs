//! Address vectors: tables from `fi_addr_t` to names, whichever type is asked for. Each bound
//! endpoint keeps the same table in terms of its engine's peers.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};

use halyard::raw::Shared;
use halyard::{Address, Peer};

use crate::abi::*;
use crate::boundary::*;
use crate::state::{Core, State};

type Name = [u8; Address::LENGTH];

#[derive(Default)]
pub struct Peers {
    /// By `fi_addr_t`.
    peers: Vec<Option<Peer>>,
    /// By peer: the `fi_addr_t` under which it was last inserted.
    sources: Vec<u64>,
    /// Whether a peer has ever had two of them at once.
    has_aliases: bool,
}

impl Peers {
    #[inline(always)]
    pub fn peer(&self, address: u64) -> Result<Peer> {
        self.peers.get(address as usize).copied().flatten().ok_or(Errno(FI_EINVAL))
    }

    #[inline]
    pub fn source(&self, peer: Peer) -> u64 {
        self.sources.get(peer.index()).copied().unwrap_or(FI_ADDR_NOTAVAIL)
    }
}

impl State {
    fn learn(&mut self, index: usize, name: &Address) -> Result {
        let peer = self.engine.add_peer(name)?;
        self.addresses.has_aliases |= self.addresses.source(peer) != FI_ADDR_NOTAVAIL;
        let Peers { peers, sources, .. } = &mut self.addresses;
        peers.resize(peers.len().max(index + 1), None);
        sources.resize(sources.len().max(peer.index() + 1), FI_ADDR_NOTAVAIL);
        (peers[index], sources[peer.index()]) = (Some(peer), index as u64);
        Ok(())
    }

    /// The engine keeps the peer, since MPIs remove one while their last sends to it are under way.
    fn forget(&mut self, index: usize) {
        let Peers { peers, sources, has_aliases } = &mut self.addresses;
        if let Some(peer) = peers.get_mut(index).and_then(Option::take)
            && sources[peer.index()] == index as u64
        {
            let alias = has_aliases.then(|| peers.iter().position(|&it| it == Some(peer)));
            sources[peer.index()] = alias.flatten().map_or(FI_ADDR_NOTAVAIL, |it| it as u64);
        }
    }
}

#[repr(C)]
pub struct AddressVector {
    head: fid_av,
    table: Mutex<Names>,
}

#[derive(Default)]
struct Names {
    /// By `fi_addr_t`.
    names: Vec<Option<Address>>,
    vacant: BTreeSet<usize>,
    endpoints: Vec<Weak<Shared<State>>>,
}

impl Names {
    fn cores(&self) -> impl Iterator<Item = Core> {
        self.endpoints.iter().filter_map(Weak::upgrade)
    }

    fn name(&self, address: u64) -> Result<&Address> {
        self.names.get(address as usize).and_then(Option::as_ref).ok_or(Errno(FI_EINVAL))
    }

    fn insert(&mut self, name: &Name) -> Result<u64> {
        let name = Address::from_bytes(name)?;
        let index = self.vacant.pop_first().unwrap_or(self.names.len());
        self.names.resize(self.names.len().max(index + 1), None);
        let learnt = self.cores().try_for_each(|core| core.lock().learn(index, &name));
        self.names[index] = Some(name);
        learnt.map(|()| index as u64).inspect_err(|_| _ = self.remove(index as u64))
    }

    fn remove(&mut self, address: u64) -> Result {
        self.name(address)?;
        self.names[address as usize] = None;
        self.vacant.insert(address as usize);
        self.cores().for_each(|core| core.lock().forget(address as usize));
        Ok(())
    }
}

impl AddressVector {
    pub fn join(&self, core: &Core) -> Result {
        let mut table = locked(&self.table);
        for (index, name) in table.names.iter().enumerate() {
            name.iter().try_for_each(|name| core.lock().learn(index, name))?;
        }
        table.endpoints.retain(|endpoint| endpoint.strong_count() > 0);
        table.endpoints.push(Arc::downgrade(core));
        Ok(())
    }
}

pub extern "C" fn open(
    _: Unused,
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
        if attributes.r#type == 0 {
            attributes.r#type = FI_AV_TABLE;
        }
        let head =
            fid_av { fid: fid::closable::<AddressVector>(FI_CLASS_AV, context), ops: &CALLS };
        hand_over(AddressVector { head, table: Mutex::default() }, out)
    })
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
        let (mut table, mut inserted) = (locked(&vector.table), 0);
        // SAFETY: there are that many names.
        for (index, name) in unsafe { array(names, length) }.iter().enumerate() {
            let (address, error) = match table.insert(name) {
                Ok(address) => (address, 0),
                Err(Errno(error)) => (FI_ADDR_NOTAVAIL, error),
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
        let mut table = locked(&vector.table);
        // SAFETY: there are that many addresses.
        unsafe { array(addresses, length) }.iter().try_for_each(|&it| table.remove(it))
    })
}

unsafe extern "C" fn look_up(
    vector: &AddressVector,
    address: u64,
    into: *mut u8,
    room: &mut usize,
) -> c_int {
    status(|| {
        let name = locked(&vector.table).name(address)?.to_bytes();
        // SAFETY: the buffer has that room. This call may cut a name short.
        _ = unsafe { copy_out(&name, into, room) };
        Ok(())
    })
}

/// Programs log this text, so it leaves out the secret.
unsafe extern "C" fn print(_: Unused, name: &Name, into: *mut u8, room: &mut usize) -> *mut u8 {
    shield((), || {
        let text =
            Address::from_bytes(name).map_or_else(|it| it.to_string(), |it| format!("{it:?}"));
        // SAFETY: the buffer has that room.
        *room = unsafe { copy_text(text.as_bytes(), into, *room) };
    });
    into
}
