//! What an endpoint has on each port that it uses, for all its peers together.

use std::sync::Arc;

use halyard_config::{Settings, info};
use halyard_hal::{Error, Result};
use halyard_rdma::sys::ibv_atomic_cap;
use halyard_rdma::{Nic, Port, with_room_to_pin};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::budget::Budget;
use crate::buffers::{Buffer, Pool};
use crate::calls::Calls;
use crate::completions::{Channel, Completions};
use crate::inbox::Inbox;
use crate::wire::MOST_PORTS;

/// Drivers add one, and round up to a power of two.
const SEND_COMPLETIONS: usize = (1 << 14) - 1;
/// What the endpoint's epoll says for a completion channel. For a socket it says the peer's number.
pub const CHANNEL: u64 = u64::MAX;

/// Fields are in the order in which they must end.
pub struct Station {
    pub inbox: Option<Inbox>,
    pub sent: Completions,
    pub channel: Channel,
    pub pool: Pool,
    pub nic: Arc<Nic>,
    /// The entries of `sent`.
    pub budget: Budget,
    pub counters: Counters,
}

/// `docs/verbs.md` says what each means.
#[derive(Default)]
pub struct Counters {
    pub work_requests: u64,
    pub doorbells: u64,
    pub completions: u64,
    pub frames_inline: u64,
    pub bytes_copied: u64,
    pub bytes_transferred: u64,
    pub queue_pairs: u64,
    pub wake_ups: u64,
    pub buffers_reclaimed: u64,
}

impl Counters {
    pub fn report(&self, report: &mut dyn FnMut(&str, u64)) {
        report("work_requests", self.work_requests);
        report("doorbells", self.doorbells);
        report("completions", self.completions);
        report("frames_inline", self.frames_inline);
        report("bytes_copied", self.bytes_copied);
        report("bytes_transferred", self.bytes_transferred);
        report("queue_pairs", self.queue_pairs);
        report("wake_ups", self.wake_ups);
        report("buffers_reclaimed", self.buffers_reclaimed);
    }
}

impl Station {
    #[inline]
    pub fn take_buffer(&mut self, holds_some: bool) -> Option<Buffer> {
        self.pool.take(&self.nic, holds_some)
    }

    pub fn has_atomics(&self) -> bool {
        self.nic.limits().atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE
    }
}

/// An endpoint's ports, best first. Each gets its station when it is first needed.
pub struct Stations {
    pub ports: Vec<Port>,
    pub calls: &'static Calls,
    pub settings: Settings,
    /// The completion channels, and the sockets on which notes are awaited.
    pub events: Epoll,
    stations: Vec<Option<Station>>,
}

impl Stations {
    pub fn new(settings: &Settings) -> Result<Self> {
        let mut ports = halyard_rdma::choose_ports(settings, |_| true)?;
        ports.truncate(MOST_PORTS);
        let events = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC);
        let events = events.map_err(|cause| Error::system("make an epoll", cause))?;
        let stations = ports.iter().map(|_| None).collect();
        Ok(Self { ports, calls: Calls::get()?, settings: settings.clone(), events, stations })
    }

    /// The station of a port that has a queue pair, and so is open.
    #[inline]
    pub fn at(&mut self, port: usize) -> &mut Station {
        self.stations[port].as_mut().expect("a station opens before its first queue pair")
    }

    #[inline]
    pub fn get(&mut self, port: usize) -> Option<&mut Station> {
        self.stations[port].as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Station> {
        self.stations.iter().flatten()
    }

    pub fn open(&mut self, port: usize) -> Result<&mut Station> {
        if self.stations[port].is_none() {
            self.stations[port] = Some(with_room_to_pin(|| self.open_anew(&self.ports[port]))?);
        }
        Ok(self.at(port))
    }

    /// Opens a port, and makes it ready to receive frames.
    pub fn open_inbox(&mut self, port: usize) -> Result<()> {
        let (calls, buffers) = (self.calls, self.settings.verbs_receive_buffers);
        let station = self.open(port)?;
        if station.inbox.is_none() {
            let make = || Inbox::new(calls, &station.nic, &station.channel, buffers);
            station.inbox = Some(with_room_to_pin(make)?);
        }
        Ok(())
    }

    fn open_anew(&self, port: &Port) -> Result<Station> {
        let nic = Nic::open(port, &self.settings)?;
        let channel = Channel::new(self.calls, &nic)?;
        let entries = SEND_COMPLETIONS.min(nic.limits().max_cqe as usize);
        let (sent, mut pool) = (Completions::new(&nic, &channel, entries)?, Pool::default());
        pool.grow(&nic)?;
        self.events
            .add(channel.descriptor(), EpollEvent::new(EpollFlags::EPOLLIN, CHANNEL))
            .map_err(|cause| Error::system("watch a completion channel", cause))?;
        let Port { protocol, address, gid_index, .. } = port;
        info!("verbs uses {port}: {protocol}, {address}, GID index {gid_index}");
        let (budget, counters) = (Budget::new(entries), Counters::default());
        Ok(Station { inbox: None, sent, channel, pool, nic, budget, counters })
    }
}
