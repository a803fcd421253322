//! The set of backends that one endpoint uses, opened in the order that the settings prefer.
//!
//! Built-in backends are fields and a [`Lane`] is an enum, so a call to one inlines.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use halyard_config::Settings;
use halyard_hal::{
    Card, Contact, Endpoint, Error, ErrorKind, Header, Payload, Peer, Reach, Rest, Result, Sink,
    Span,
};
use halyard_loopback::Loopback;
use halyard_shm::Shm;

/// One open backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// `shm`
    Shm,
    /// `self`
    Loopback,
}

/// An endpoint's open backends.
pub struct Backends {
    shm: Option<Shm>,
    loopback: Option<Loopback>,
    lanes: Vec<(String, Lane)>,
}

/// Runs `$call` on the backend of `$lane`; `$access` is `as_ref` or `as_mut`.
macro_rules! on_lane {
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
        }
    };
}

const OPEN: &str = "a lane names an open backend";

impl Backends {
    /// Every backend's name, in the default order of preference.
    pub const NAMES: &[&str] = &["self", "shm"];

    /// Opens the backends that `settings` allow.
    pub fn open(settings: &Settings) -> Result<Self> {
        let names = settings.backends.resolve(Self::NAMES);
        let mut this = Self { shm: None, loopback: None, lanes: Vec::new() };
        for name in names.map_err(|error| Error::new(ErrorKind::Setting, error))? {
            let lane = if name == "shm" {
                this.shm = Some(Shm::new(settings)?);
                Lane::Shm
            } else {
                this.loopback = Some(Loopback::default());
                Lane::Loopback
            };
            this.lanes.push((name, lane));
        }
        Ok(this)
    }

    /// The open backends with their names, the most preferred first.
    pub fn lanes(&self) -> impl Iterator<Item = (&str, Lane)> {
        self.lanes.iter().map(|(name, lane)| (name.as_str(), *lane))
    }

    /// See [`Endpoint::card`].
    pub fn card(&self, lane: Lane) -> Card {
        on_lane!(self.as_ref(lane), backend => backend.card())
    }

    /// See [`Endpoint::attach`].
    pub fn attach(&mut self, lane: Lane, peer: Peer, contact: Contact) -> Result<Reach> {
        on_lane!(self.as_mut(lane), backend => backend.attach(peer, contact))
    }

    /// See [`Endpoint::detach`].
    pub fn detach(&mut self, lane: Lane, peer: Peer, sink: &mut impl Sink) {
        on_lane!(self.as_mut(lane), backend => backend.detach(peer, sink));
    }

    /// See [`Endpoint::send`].
    #[inline(always)]
    pub fn send(&mut self, lane: Lane, peer: Peer, header: Header, payload: Payload<'_>) -> bool {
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

    /// Polls every backend.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let looped = self.loopback.as_mut().is_some_and(|backend| backend.poll(sink));
        looped | self.shm.as_mut().is_some_and(|backend| backend.poll(sink))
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
    }
}
