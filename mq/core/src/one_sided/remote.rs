//! Names for memory at a peer.

use std::ptr::NonNull;
use std::sync::Arc;

use halyard_hal::{Peer, Result};

use super::action::Action;
use super::key::{Access, Key};
use super::segment::View;

/// A peer's region, from [`Context::attach`](super::Context::attach). Every context of the same
/// domain may use it.
#[derive(Clone, Debug)]
pub struct Remote {
    pub(super) peer: Peer,
    pub(super) key: Key,
    pub(super) view: Option<Arc<View>>,
}

impl Remote {
    /// The region's owner.
    #[inline]
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The region's key.
    #[inline]
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// The region's first byte, if it is mapped into this process.
    ///
    /// Loads, stores and the processor's atomics may use [`Key::length`] bytes from there, as far
    /// as the key's rights and atomic domain go,
    /// for as long as this value or a clone lives: they do not fault even
    /// if the owner deregisters or dies. A context's fence and quiet order them too.
    #[inline]
    pub fn pointer(&self) -> Option<NonNull<u8>> {
        self.view.as_deref().map(View::start)
    }

    /// The place `offset` bytes into the region. The operation that uses it checks it.
    #[inline(always)]
    pub fn at(&self, offset: usize) -> Location<'_> {
        let address = self.key.origin.wrapping_add(offset as u64);
        Location { peer: self.peer, key: self.key.id, address, remote: Some(self) }
    }
}

/// Where an operation acts.
#[derive(Clone, Copy, Debug)]
pub struct Location<'a> {
    pub(super) peer: Peer,
    key: u64,
    address: u64,
    pub(super) remote: Option<&'a Remote>,
}

impl Location<'_> {
    /// The place at `address` in the region of `peer` whose [`Key::id`] is `key`, with no attach.
    ///
    /// The region's first byte is at [`Key::origin`]. It takes the same paths as a [`Remote`], but
    /// a wrong key or range may come to light only when the operation completes.
    #[doc(hidden)]
    #[inline]
    pub const fn bare(peer: Peer, key: u64, address: u64) -> Self {
        Self { peer, key, address, remote: None }
    }

    /// The owner of its region.
    #[inline]
    pub const fn peer(&self) -> Peer {
        self.peer
    }

    #[inline(always)]
    pub(super) fn access(&self, action: &Action) -> Access {
        let (length, needs) = (action.length() as u64, action.needs());
        Access { key: self.key, address: self.address, length, needs }
    }

    /// The address for `action` in this process, if it is mapped and allowed.
    #[inline(always)]
    pub(super) fn mapped(&self, action: &Action) -> Option<*mut u8> {
        let view = self.remote?.view.as_ref().filter(|view| view.key.suits_cpu(action))?;
        view.admit(self.access(action)).ok()
    }

    /// Checks `action` against what is known here.
    pub(super) fn check(&self, action: &Action) -> Result<()> {
        let access = self.access(action);
        match self.remote {
            Some(Remote { view: Some(view), .. }) => view.admit(access).map(drop),
            Some(remote) => remote.key.admit(access).map(drop),
            None => Ok(()),
        }
        .map_err(|refusal| refusal.explain(self.peer, access))
    }
}
