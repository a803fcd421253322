//! The set of backends that one endpoint uses, opened in the order that the settings prefer.
//!
//! Built-in backends are fields and a [`Lane`] is an enum, so a call to one inlines.

mod open;
mod plugins;
mod queues;
mod shortfall;

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use halyard_hal::plugin::Plugin;
use halyard_hal::{
    Card, Contact, Endpoint, Header, Payload, Peer, Reach, Registration, Rest, Result, Rights,
    Sink, Span, Transfer,
};
use halyard_loopback::Loopback;
use halyard_shm::Shm;
use halyard_tcp::Tcp;

pub use plugins::{load as load_plugin, load_one_sided};
pub use queues::{examine_queues, open_queues};
pub use shortfall::Shortfall;

/// One open backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// `shm`
    Shm,
    /// `self`
    Loopback,
    /// `tcp`
    Tcp,
    /// A plugin, by the order of loading.
    Plugin(u8),
}

/// An endpoint's open backends.
#[derive(Default)]
pub struct Backends {
    shm: Option<Shm>,
    loopback: Option<Loopback>,
    /// Whether `tcp` or a plugin has ever had a peer. Until then a poll leaves them alone.
    reaches_out: bool,
    tcp: Option<Tcp>,
    plugins: Vec<Plugin>,
    lanes: Vec<(String, Lane)>,
    shortfall: Option<Arc<Shortfall>>,
}

/// Runs `$call` on the backend of `$lane`; `$access` is `as_ref` or `as_mut`.
macro_rules! on_lane {
    (@as_ref $place:expr) => { &$place };
    (@as_mut $place:expr) => { &mut $place };
    ($self:ident.$access:ident($lane:expr), $backend:ident => $call:expr) => {
        match $lane {
            Lane::Shm => {
                let $backend = $self.shm.$access().expect(OPEN);
                $call
            }
            Lane::Loopback => {
                let $backend = $self.loopback.$access().expect(OPEN);
                $call
            }
            Lane::Tcp => {
                let $backend = $self.tcp.$access().expect(OPEN);
                $call
            }
            Lane::Plugin(index) => {
                let $backend = on_lane!(@$access $self.plugins[usize::from(index)]);
                $call
            }
        }
    };
}

const OPEN: &str = "a lane names an open backend";

impl Backends {
    /// The open backends with their names, the most preferred first.
    pub fn lanes(&self) -> impl Iterator<Item = (&str, Lane)> {
        self.lanes.iter().map(|(name, lane)| (name.as_str(), *lane))
    }

    /// Whether the backend reaches other machines.
    pub fn is_network(&self, lane: Lane) -> bool {
        match lane {
            Lane::Plugin(index) => self.plugins[usize::from(index)].is_network(),
            _ => lane == Lane::Tcp,
        }
    }

    /// What to ask before a connection is made for the backend, if it stands in for a better one.
    pub fn shortfall(&self, lane: Lane) -> Option<Arc<Shortfall>> {
        self.shortfall.clone().filter(|_| lane == Lane::Tcp)
    }

    /// See [`Endpoint::card`].
    pub fn card(&self, lane: Lane) -> Card {
        on_lane!(self.as_ref(lane), backend => backend.card())
    }

    /// See [`Endpoint::attach`].
    pub fn attach(&mut self, lane: Lane, peer: Peer, contact: Contact) -> Result<Reach> {
        self.reaches_out |= matches!(lane, Lane::Tcp | Lane::Plugin(_));
        if let Some(shm) = self.shm.as_mut().filter(|_| lane != Lane::Shm) {
            shm.exclude(peer);
        }
        on_lane!(self.as_mut(lane), backend => backend.attach(peer, contact))
    }

    /// See [`Endpoint::detach`].
    pub fn detach(&mut self, lane: Lane, peer: Peer, sink: &mut impl Sink) {
        on_lane!(self.as_mut(lane), backend => backend.detach(peer, sink));
    }

    /// See [`Endpoint::send`].
    #[inline(always)]
    pub fn send(&mut self, lane: Lane, peer: Peer, header: Header, payload: Payload<'_>) -> bool {
        match &mut self.shm {
            Some(shm) if lane == Lane::Shm => shm.send(peer, header, payload),
            // Field by field, so that on the way above the header stays in registers.
            _ => self.send_on_any(lane, peer, header.kind, header.words.into(), payload),
        }
    }

    #[inline(never)]
    fn send_on_any(
        &mut self,
        lane: Lane,
        peer: Peer,
        kind: u8,
        words: (u64, u64),
        payload: Payload<'_>,
    ) -> bool {
        let header = Header { words: words.into(), kind };
        on_lane!(self.as_mut(lane), backend => backend.send(peer, header, payload))
    }

    /// See [`Endpoint::send_with`].
    pub fn send_with(
        &mut self,
        lane: Lane,
        peer: Peer,
        header: Header,
        capacity: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> usize,
    ) -> bool {
        on_lane!(self.as_mut(lane), backend => backend.send_with(peer, header, capacity, fill))
    }

    /// See [`Endpoint::flushed`].
    pub fn flushed(&mut self, lane: Lane, peer: Peer) -> bool {
        on_lane!(self.as_mut(lane), backend => backend.flushed(peer))
    }

    /// See [`Endpoint::get`].
    ///
    /// # Safety
    /// As for that method.
    pub unsafe fn get(&mut self, lane: Lane, peer: Peer, local: Span, address: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        on_lane!(self.as_mut(lane), backend => unsafe { backend.get(peer, local, address) })
    }

    /// See [`Endpoint::register`].
    ///
    /// # Safety
    /// As for that method.
    pub unsafe fn register(
        &mut self,
        lane: Lane,
        span: Span,
        rights: Rights,
    ) -> Result<Registration> {
        // SAFETY: the caller's promise.
        on_lane!(self.as_mut(lane), backend => unsafe { backend.register(span, rights) })
    }

    /// See [`Endpoint::deregister`].
    pub fn deregister(&mut self, lane: Lane, registration: Registration) {
        on_lane!(self.as_mut(lane), backend => backend.deregister(registration));
    }

    /// See [`Endpoint::start`].
    ///
    /// # Safety
    /// As for that method.
    pub unsafe fn start(&mut self, lane: Lane, peer: Peer, transfer: &Transfer) -> bool {
        // SAFETY: the caller's promise.
        on_lane!(self.as_mut(lane), backend => unsafe { backend.start(peer, transfer) })
    }

    /// Polls every backend.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let looped = self.loopback.as_mut().is_some_and(|backend| backend.poll(sink));
        let outer = self.reaches_out && self.poll_outer(sink);
        looped | outer | self.shm.as_mut().is_some_and(|backend| backend.poll(sink))
    }

    #[inline(never)]
    fn poll_outer(&mut self, sink: &mut impl Sink) -> bool {
        let any = self.tcp.as_mut().is_some_and(|backend| backend.poll(sink));
        self.plugins.iter_mut().fold(any, |any, plugin| any | plugin.poll(sink))
    }

    /// Clears old wake-ups and arms every backend. The answer is the most restless of theirs.
    pub fn arm(&mut self) -> Rest {
        let arm = |&(_, lane): &(String, Lane)| {
            on_lane!(self.as_mut(lane), backend => {
                backend.disarm();
                backend.arm()
            })
        };
        self.lanes.iter().map(arm).max().unwrap_or(Rest::UntilWoken)
    }

    /// See [`Endpoint::wait_descriptor`].
    pub fn wait_descriptor(&self, lane: Lane) -> Option<BorrowedFd<'_>> {
        on_lane!(self.as_ref(lane), backend => backend.wait_descriptor())
    }

    /// See [`Endpoint::counters`].
    pub fn counters(&self, lane: Lane, report: &mut dyn FnMut(&str, u64)) {
        on_lane!(self.as_ref(lane), backend => backend.counters(report));
        if let Some(shortfall) = self.shortfall(lane) {
            report("connections_in_place_of_rdma", shortfall.connections());
        }
    }
}
