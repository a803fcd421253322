//! The plugin as a backend, with the CPU writing the work requests.

mod link;
mod repair;
mod ring;
mod transfers;

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::Arc;

use halyard_config::Settings;
use halyard_hal::plugin::Backend;
use halyard_hal::{
    Card, Contact, Endpoint, Flow, Header, Peer, Reach, Registration, Rest, Result, Rights, Sink,
    Span, Transfer,
};
use halyard_rdma::{Memory, unsupported};
use zerocopy::IntoBytes;

use self::link::Link;
use crate::adapter::Adapter;
use crate::uar::Uar;

pub struct Mlx5 {
    /// By peer.
    links: Vec<Option<Box<Link>>>,
    /// The peers that have links. A poll starts where the last one paused.
    attached: Vec<Peer>,
    next: usize,
    /// By remote key.
    registered: HashMap<u64, Memory>,
    uar: Arc<Uar>,
    adapter: Arc<Adapter>,
}

impl Backend for Mlx5 {
    const NETWORK: bool = true;

    fn open(settings: &Settings) -> Result<Self> {
        if !settings.backends.names("mlx5") {
            return Err(unsupported("it carries host traffic only if HALYARD_BACKENDS names it"));
        }
        let adapter = Adapter::open(Adapter::ports(settings)?.swap_remove(0), settings)?;
        let (uar, registered) = (Uar::new(&adapter, false)?, HashMap::new());
        Ok(Self { links: Vec::new(), attached: Vec::new(), next: 0, registered, uar, adapter })
    }
}

impl Mlx5 {
    #[inline]
    fn link(&mut self, peer: Peer) -> Option<&mut Link> {
        self.links.get_mut(peer.index())?.as_deref_mut()
    }
}

impl Endpoint for Mlx5 {
    fn card(&self) -> Card {
        Card { bytes: self.adapter.port.address.as_bytes().into(), descriptor: None }
    }

    fn attach(&mut self, peer: Peer, contact: Contact) -> Result<Reach> {
        let link = Link::new(&self.adapter, &self.uar, &contact)?;
        self.links.resize_with(self.links.len().max(peer.index() + 1), || None);
        self.links[peer.index()] = Some(Box::new(link));
        self.attached.push(peer);
        let atomics = if self.adapter.can.atomics { Rights::ATOMIC } else { Rights::empty() };
        let mut reach = Reach::new(ring::MAX_PAYLOAD, ring::MAX_PAYLOAD);
        reach.transfers = Rights::READ | Rights::WRITE | atomics;
        Ok(reach)
    }

    fn detach(&mut self, peer: Peer, sink: &mut impl Sink) {
        self.attached.retain(|&other| other != peer);
        if let Some(mut link) = self.links.get_mut(peer.index()).and_then(Option::take) {
            link.drain(peer, sink);
        }
    }

    #[inline]
    fn send_with(
        &mut self,
        peer: Peer,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        self.link(peer).is_some_and(|link| link.send(header, capacity, fill))
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut busy = false;
        for _ in 0..self.attached.len() {
            self.next = if self.next + 1 < self.attached.len() { self.next + 1 } else { 0 };
            let peer = self.attached[self.next];
            match self.link(peer).and_then(|link| link.poll(peer, sink)) {
                Some(Flow::Pause) => return true,
                flow => busy |= flow.is_some(),
            }
        }
        busy
    }

    fn flushed(&mut self, peer: Peer) -> bool {
        self.link(peer).is_none_or(|link| link.is_flushed())
    }

    unsafe fn register(&mut self, span: Span, rights: Rights) -> Result<Registration> {
        // SAFETY: the caller's promise.
        let memory = unsafe { self.adapter.nic.register(span, rights) }?;
        let key = memory.remote_key().into();
        self.registered.insert(key, memory);
        Ok(Registration { key, handle: key })
    }

    fn deregister(&mut self, registration: Registration) {
        self.registered.remove(&registration.handle);
    }

    unsafe fn start(&mut self, peer: Peer, transfer: &Transfer) -> bool {
        // SAFETY: the caller's promise.
        self.link(peer).is_some_and(|link| unsafe { link.start(transfer) })
    }

    /// An RDMA write raises no event.
    fn arm(&mut self) -> Rest {
        halyard_rdma::sweep_cache();
        Rest::Timed
    }

    fn counters(&self, report: &mut dyn FnMut(&str, u64)) {
        halyard_rdma::report_cache(report);
    }
}
