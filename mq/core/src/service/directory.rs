//! The peers that an endpoint knows, and the news of them that the engine has yet to take.
//!
//! A peer only moves forward: idle, dialling, linked, lost. One that comes back is a new peer.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use halyard_hal::{Contact, Descriptor, Error, ErrorKind, Peer, Result};
use nix::sys::socket::{Shutdown, shutdown};
use serde_json::{Value, json};

use super::survey::Wait;
use super::{News, Summons};
use crate::Address;
use crate::address::Secret;
use crate::slab::Slab;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Dialling,
    Linked,
    Lost,
}

struct Record {
    address: Address,
    state: State,
    /// The link, or while dialling the connection that has carried our hello.
    socket: Option<Arc<Descriptor>>,
    /// The peer's number for us, once linked.
    known_as: Option<Peer>,
    whereabouts: Option<String>,
    /// Whether a side channel to it has fallen silent since it last answered one.
    silent: bool,
}

/// What to do with a peer's request for a link.
pub(super) enum Admission {
    Welcome(Peer),
    /// Another connection between the two is the one to keep.
    Crossed,
    Refused(Error),
}

pub(super) struct Directory {
    records: HashMap<Peer, Record>,
    /// The newest number for each endpoint. Its listeners are no part of who it is.
    numbers: HashMap<(u64, Secret), Peer>,
    next: u32,
    pub news: Vec<News>,
    pub summons: Summons,
    pub waits: Slab<Wait>,
}

/// The number by which every endpoint knows itself.
pub(crate) const OURSELVES: Peer = Peer::from_number(0);

fn identity(address: &Address) -> (u64, Secret) {
    (address.id(), *address.secret())
}

impl Directory {
    pub fn new(own: &Address, whereabouts: String) -> Self {
        let mut this = Self {
            records: HashMap::new(),
            numbers: HashMap::new(),
            next: 0,
            news: Vec::new(),
            summons: Summons::default(),
            waits: Slab::default(),
        };
        let record = this.enter(own);
        (record.state, record.whereabouts) = (State::Linked, Some(whereabouts));
        this
    }

    /// Whether a sleeping engine must wake.
    pub fn is_urgent(&self) -> bool {
        !self.news.is_empty() || self.summons.question.is_some()
    }

    pub fn find(&self, address: &Address) -> Option<Peer> {
        self.numbers.get(&identity(address)).copied()
    }

    pub fn add(&mut self, address: &Address) -> Result<Peer> {
        if let Some(peer) = self.find(address) {
            return Ok(peer);
        }
        let peer = self.unused()?;
        self.enter(address);
        Ok(peer)
    }

    fn unused(&self) -> Result<Peer> {
        if self.next < Peer::LIMIT {
            return Ok(Peer::from_number(self.next));
        }
        let why = format_args!("an endpoint can meet at most {} peers in its life", Peer::LIMIT);
        Err(Error::new(ErrorKind::Limit, why))
    }

    /// Gives `address` the next number.
    fn enter(&mut self, address: &Address) -> &mut Record {
        let (peer, address) = (Peer::from_number(self.next), address.clone());
        self.next += 1;
        self.numbers.insert(identity(&address), peer);
        let record = Record {
            address,
            state: State::Idle,
            socket: None,
            known_as: None,
            whereabouts: None,
            silent: false,
        };
        self.records.entry(peer).or_insert(record)
    }

    pub fn address_of(&self, peer: Peer) -> Option<&Address> {
        self.records.get(&peer).map(|record| &record.address)
    }

    pub fn describe(&self, peer: Peer) -> String {
        match self.records.get(&peer).and_then(|record| record.whereabouts.as_ref()) {
            Some(whereabouts) => format!("{peer} ({whereabouts})"),
            None => peer.to_string(),
        }
    }

    /// Notes that `peer` has answered a side channel, from where it runs.
    pub fn locate(&mut self, peer: Peer, whereabouts: String) {
        if let Some(record) = self.records.get_mut(&peer) {
            (record.whereabouts, record.silent) = (Some(whereabouts), false);
        }
    }

    pub fn note_silence(&mut self, peer: Peer) {
        self.records.entry(peer).and_modify(|record| record.silent = true);
    }

    pub fn is_silent(&self, peer: Peer) -> bool {
        self.records.get(&peer).is_some_and(|record| record.silent)
    }

    /// The peer as a report names it. Its endpoint's id is the same in every process's report.
    pub fn identify(&self, peer: Peer) -> Value {
        let record = self.records.get(&peer);
        json!({
            "number": peer.number(),
            "endpoint": record.map(|record| format!("{:016x}", record.address.id())),
            "process": record.and_then(|record| record.whereabouts.as_deref()),
        })
    }

    /// The peer's address, if it was idle and is now to be dialled.
    pub fn start_dialling(&mut self, peer: Peer) -> Option<Address> {
        let record = self.records.get_mut(&peer).filter(|record| record.state == State::Idle)?;
        record.state = State::Dialling;
        Some(record.address.clone())
    }

    pub fn is_dialling(&self, peer: Peer) -> bool {
        self.records.get(&peer).is_some_and(|record| record.state == State::Dialling)
    }

    /// Notes which connection, if any, awaits a reply to our hello.
    pub fn commit(&mut self, peer: Peer, socket: Option<Arc<Descriptor>>) {
        if let Some(record) = self.records.get_mut(&peer).filter(|it| it.state == State::Dialling) {
            record.socket = socket;
        }
    }

    /// Judges a hello from `address`, which has the number `known_as` for us. Changes nothing.
    pub fn admit(&self, address: &Address, known_as: Peer) -> Admission {
        let newcomer = || self.unused().map_or_else(Admission::Refused, Admission::Welcome);
        let refused = |why| Admission::Refused(Error::new(ErrorKind::Unreachable, why));
        let Some(peer) = self.find(address) else { return newcomer() };
        let record = &self.records[&peer];
        // When both have sent a hello, both keep the connection that the lower id made.
        let ours_wins = self.address_of(OURSELVES).is_some_and(|own| own.id() < address.id());
        match record.state {
            _ if peer == OURSELVES => refused("it has the same address as the caller"),
            State::Dialling if record.socket.is_some() && ours_wins => Admission::Crossed,
            State::Idle | State::Dialling => Admission::Welcome(peer),
            // Numbers only grow, so a greater one means that it has removed us and added us again.
            _ if Some(known_as) > record.known_as => newcomer(),
            State::Linked => Admission::Crossed,
            State::Lost => refused("it has hung up on the caller"),
        }
    }

    /// Makes the number that [`Directory::admit`] chose for `address` real.
    pub fn welcome(&mut self, peer: Peer, address: &Address) {
        if !self.records.contains_key(&peer) {
            if let Some(former) = self.find(address) {
                self.lose(former, "has removed this endpoint");
            }
            self.enter(address);
        }
    }

    pub fn link(&mut self, peer: Peer, backend: usize, contact: Contact, whereabouts: String) {
        let Some(record) = self.records.get_mut(&peer) else { return };
        record.state = State::Linked;
        record.socket = contact.socket.clone();
        record.known_as = Some(contact.known_as);
        record.whereabouts = Some(whereabouts);
        self.news.push(News::Linked { peer, backend, contact });
    }

    /// Whether `peer` is linked, and has the number `known_as` for us.
    pub fn is_linked(&self, peer: Peer, known_as: Peer) -> bool {
        let record = self.records.get(&peer);
        record.is_some_and(|it| it.state == State::Linked && it.known_as == Some(known_as))
    }

    /// Whether `peer` is linked, and has not hung up since the last news of it.
    pub fn is_up(&self, peer: Peer) -> bool {
        let record = self.records.get(&peer).filter(|it| it.state == State::Linked);
        record.and_then(|it| it.socket.as_ref()).is_some_and(|socket| !socket.hung_up())
    }

    /// Ends a link, because the peer did what `predicate` says.
    pub fn lose(&mut self, peer: Peer, predicate: &str) {
        let why = format!("{} {predicate}", self.describe(peer));
        self.fail(peer, Error::new(ErrorKind::PeerLost, why));
    }

    /// Ends whatever was under way with `peer`, and tells of it once.
    pub fn fail(&mut self, peer: Peer, error: Error) {
        let Some(record) = self.records.get_mut(&peer).filter(|_| peer != OURSELVES) else {
            return;
        };
        record.socket = None;
        if let State::Dialling | State::Linked = std::mem::replace(&mut record.state, State::Lost) {
            self.news.push(News::Lost { peer, error });
        }
    }

    /// Lets the peer see a hang-up now, though a backend may hold the socket for longer.
    ///
    /// Only the engine may ask for this, and reading stays open: `shm` takes a hang-up as proof
    /// that the other engine has stopped writing into its memory.
    pub fn hang_up(&mut self, peer: Peer) {
        let Some(record) = self.records.get(&peer) else { return };
        if let Some(socket) = &record.socket {
            _ = shutdown(socket.as_raw_fd(), Shutdown::Write);
        }
        // An idle peer stays idle, so that a later dial still ends in news.
        if record.state != State::Idle {
            self.lose(peer, "was disconnected by this endpoint");
        }
    }

    pub fn forget(&mut self, peer: Peer) {
        if peer == OURSELVES {
            return;
        }
        self.hang_up(peer);
        let Some(record) = self.records.remove(&peer) else { return };
        if self.find(&record.address) == Some(peer) {
            self.numbers.remove(&identity(&record.address));
        }
        self.news.retain(|news| news.peer() != Some(peer));
    }

    /// Closes every socket.
    pub fn clear(&mut self) {
        self.records.clear();
        self.numbers.clear();
        self.news.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peer_past_the_last_number_is_refused_whoever_dials() {
        let address = |id| Address::new(id, [0; 16]);
        let mut directory = Directory::new(&address(0), String::new());
        directory.next = Peer::LIMIT - 1;
        let last = directory.add(&address(1)).unwrap();
        let Admission::Refused(refusal) = directory.admit(&address(2), last) else { panic!() };
        for error in [directory.add(&address(2)).unwrap_err(), refusal] {
            assert_eq!(error.kind(), ErrorKind::Limit);
            assert!(error.to_string().contains("16777215 peers"), "{error}");
        }
        assert_eq!(directory.add(&address(1)).unwrap(), last);
    }
}
