//! The peers of an endpoint, as programs hold them.
//!
//! Invariant: a [`Remote`] lives as long as its endpoint, since statuses and tokens name it too.

use std::collections::HashMap;
use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use halyard::Peer;
use halyard::raw::Engine;

use crate::abi::{Out, given};
use crate::endpoint::{Endpoint, State};
use crate::error::{Code, call};

/// The number by which an engine knows itself.
pub const THIS: Peer = Peer::from_number(0);

/// What a `psm2_epaddr_t` points to.
pub struct Remote {
    pub peer: Peer,
    /// Whether `shm` carries it.
    pub local: bool,
    pub id: u64,
    pub context: AtomicPtr<c_void>,
    endpoint: *const Endpoint,
}

impl Remote {
    #[inline(always)]
    pub fn endpoint(&self) -> &Endpoint {
        // SAFETY: the endpoint owns this.
        unsafe { &*self.endpoint }
    }
}

pub struct Remotes {
    by_peer: Vec<Option<Box<Remote>>>,
    /// Those that have not been disconnected.
    pub by_id: HashMap<u64, Peer>,
    /// The rendezvous thresholds that the program has set: for the network, and for `shm`.
    pub thresholds: [Option<u32>; 2],
    endpoint: *const Endpoint,
}

impl Remotes {
    pub fn new(endpoint: *const Endpoint) -> Self {
        Self { by_peer: Vec::new(), by_id: HashMap::new(), thresholds: [None; 2], endpoint }
    }

    #[inline(always)]
    pub fn get(&self, peer: Peer) -> Option<&Remote> {
        self.by_peer.get(peer.index())?.as_deref()
    }

    /// The remote for `peer`, made now if this is the first that we hear of it.
    pub fn meet(&mut self, engine: &mut Engine, peer: Peer) -> &Remote {
        if self.get(peer).is_none() {
            let id = engine.address_of(peer).map_or(0, |address| address.short());
            let (local, endpoint) = (engine.backend_of(peer) == Some("shm"), self.endpoint);
            let remote = Remote { peer, local, id, context: AtomicPtr::default(), endpoint };
            self.tune(engine, &remote);
            self.by_id.insert(id, peer);
            self.by_peer.resize_with(self.by_peer.len().max(peer.index() + 1), || None);
            self.by_peer[peer.index()] = Some(Box::new(remote));
        }
        self.get(peer).expect("it has been met")
    }

    fn tune(&self, engine: &mut Engine, remote: &Remote) {
        // With the real library, a send to oneself never waits for its receive.
        let threshold = if remote.peer == THIS {
            Some(u32::MAX)
        } else {
            self.thresholds[remote.local as usize]
        };
        if let Some(threshold) = threshold {
            engine.set_eager_limit(remote.peer, threshold as usize);
        }
    }
}

impl State {
    pub fn remote(&mut self, peer: Peer) -> &Remote {
        self.remotes.meet(&mut self.engine, peer)
    }

    pub fn set_threshold(&mut self, local: bool, threshold: u32) {
        self.remotes.thresholds[local as usize] = Some(threshold);
        for remote in self.remotes.by_peer.iter().flatten() {
            self.remotes.tune(&mut self.engine, remote);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn psm2_epaddr_setctxt(remote: Option<&Remote>, context: *mut c_void) {
    call(None, || {
        given(remote, "epaddr")?.context.store(context, Release);
        Ok(Code::OK)
    });
}

#[unsafe(no_mangle)]
extern "C" fn psm2_epaddr_getctxt(remote: Option<&Remote>) -> *mut c_void {
    remote.map_or(ptr::null_mut(), |remote| remote.context.load(Acquire))
}

/// The real library drops the label too. Halyard's errors name a peer's rank, process and host.
#[unsafe(no_mangle)]
extern "C" fn psm2_epaddr_setlabel(_remote: Option<&Remote>, _label: *const c_char) {}

#[unsafe(no_mangle)]
extern "C" fn psm2_epaddr_to_epid(remote: Option<&Remote>, id: Out<'_, u64>) -> Code {
    call(None, || {
        given(id, "epid")?.write(given(remote, "epaddr")?.id);
        Ok(Code::OK)
    })
}
