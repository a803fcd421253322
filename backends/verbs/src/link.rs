//! What an endpoint has for one peer, and the notes by which the two make their connections.
//!
//! The connection for frames is made at once, over the socket of first contact. A lane is made when
//! a transfer first needs it, and again after a refused key has ended it.

use std::collections::VecDeque;

use halyard_config::{debug, warn_once};
use halyard_hal::{Contact, Error, ErrorKind, Exchange, Peer, Result};
use nix::sys::epoll::{EpollEvent, EpollFlags};
use zerocopy::{IntoBytes, transmute};

use crate::lane::{Job, Lane};
use crate::outbox::Outbox;
use crate::pairing::{Pair, Pairing};
use crate::queue::{Queue, Role, Stamp};
use crate::station::Stations;
use crate::wire::{self, Note, nonsense};

/// The serial of the queue for frames.
pub const FRAMES: u32 = 0;

/// Transfers that have ended, and are yet to be reported.
pub type Ended = VecDeque<(Peer, u64, Result<()>)>;

pub struct Link {
    /// `None` on a one-sided endpoint.
    pub outbox: Option<Outbox>,
    pub lanes: Vec<Lane>,
    pub pairing: Pairing,
    /// Notes for which the outbox has had no room.
    pub notes: VecDeque<Note>,
    /// Why the last pair was barred.
    pub trouble: Option<Error>,
    pub has_failed: bool,
    peer: Peer,
    /// Our ends of the peer's lanes.
    targets: Vec<(Pair, Queue)>,
    /// Kept until there are frames to carry the notes.
    socket: Option<Exchange>,
    last_serial: u32,
}

impl Link {
    pub fn new(
        stations: &mut Stations,
        peer: Peer,
        contact: &Contact,
        frames: bool,
    ) -> Result<Self> {
        let pairing = Pairing::new(&stations.ports, wire::read_card(&contact.card.bytes)?)?;
        let (mut socket, mut outbox) = (Exchange::new(contact)?, None);
        if frames {
            let Pair { ours, theirs } = pairing.for_frames(&stations.ports);
            debug!(
                "verbs reaches {peer} from {} at {}",
                stations.ports[ours], pairing.theirs[theirs]
            );
            stations.open_inbox(ours)?;
            let queue = Queue::new(stations, ours, Role::Frames, peer, FRAMES)?;
            socket.send(Note { kind: Note::MEET, end: queue.end, ..Note::default() }.as_bytes())?;
            outbox = Some(Outbox::new(queue, contact.known_as));
        }
        let event = EpollEvent::new(EpollFlags::EPOLLIN, peer.number().into());
        stations
            .events
            .add(&socket, event)
            .map_err(|cause| Error::system("watch a socket", cause))?;
        Ok(Self {
            outbox,
            lanes: Vec::new(),
            pairing,
            notes: VecDeque::new(),
            trouble: None,
            has_failed: false,
            peer,
            targets: Vec::new(),
            socket: Some(socket),
            last_serial: FRAMES,
        })
    }

    pub fn is_transferring(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.jobs.is_empty())
    }

    pub fn is_opening(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.is_open)
    }

    pub fn is_listening(&self) -> bool {
        self.socket.is_some()
    }

    pub fn stop_listening(&mut self, stations: &Stations) {
        // The host has the socket open too, so closing ours would leave it watched.
        self.socket.take().inspect(|socket| _ = stations.events.delete(socket));
    }

    /// Acts on the notes that have come on the socket.
    pub fn read_socket(&mut self, stations: &mut Stations, ended: &mut Ended) -> Result<()> {
        while let Some(socket) = &mut self.socket
            && let Some(bytes) = socket.receive::<{ size_of::<Note>() }>()?
        {
            self.hear(stations, transmute!(bytes), ended)?;
        }
        Ok(())
    }

    fn tell(&mut self, stations: &mut Stations, note: Note) -> Result<()> {
        if let (None, Some(socket)) = (&self.outbox, &mut self.socket) {
            return socket.send(note.as_bytes());
        }
        self.notes.push_back(note);
        self.send_notes(stations)
    }

    /// Sends the notes that there is room for.
    pub fn send_notes(&mut self, stations: &mut Stations) -> Result<()> {
        let Some(outbox) = &mut self.outbox else { return Ok(()) };
        let station = stations.at(outbox.queue.port);
        while let Some(note) = self.notes.front()
            && outbox.has_room(station)
            && outbox.send(station, note.header(), [].as_slice().into())?
        {
            self.notes.pop_front();
        }
        Ok(())
    }

    pub fn hear(&mut self, stations: &mut Stations, note: Note, ended: &mut Ended) -> Result<()> {
        let awaited = |lane: &Lane| !lane.is_open && lane.queue.stamp.serial == note.serial.get();
        match (note.kind, &mut self.outbox, &mut self.socket, self.lanes.iter().position(awaited)) {
            (Note::MEET, Some(outbox), Some(socket), _) => {
                let theirs = self.pairing.for_frames(&stations.ports).theirs;
                outbox.queue.connect(stations, &self.pairing.theirs[theirs], note.end)?;
                socket.send(Note { kind: Note::READY, ..Note::default() }.as_bytes())?;
            }
            (Note::READY, Some(outbox), Some(_), _) => {
                outbox.is_open = true;
                self.stop_listening(stations);
            }
            (Note::OPEN, ..) => self.answer(stations, note)?,
            (Note::OPENED, .., Some(index)) => {
                let lane = &mut self.lanes[index];
                match lane.queue.connect(stations, &self.pairing.theirs[lane.pair.theirs], note.end)
                {
                    Ok(()) => lane.is_open = true,
                    Err(error) => self.end_lane(stations, index, error, ended),
                }
            }
            (Note::REFUSED, .., Some(index)) => {
                let error = Error::new(ErrorKind::System, "the peer could not make a queue pair");
                self.end_lane(stations, index, error, ended);
            }
            _ => return Err(nonsense("note")),
        }
        Ok(())
    }

    /// Makes our end of the lane that `note` asks for.
    fn answer(&mut self, stations: &mut Stations, note: Note) -> Result<()> {
        let pair = Pair { ours: note.target_port.into(), theirs: note.origin_port.into() };
        let origin =
            self.pairing.theirs.get(pair.theirs).filter(|_| pair.ours < stations.ports.len());
        let origin = origin.ok_or_else(|| nonsense("note"))?;
        self.targets.retain(|target| target.0 != pair);
        let made = Queue::new(stations, pair.ours, Role::Target, self.peer, Stamp::SERIALS - 1)
            .and_then(|queue| queue.connect(stations, origin, note.end).map(|()| queue));
        let answer = match made {
            Ok(queue) => {
                let end = queue.end;
                self.targets.push((pair, queue));
                Note { kind: Note::OPENED, end, ..note }
            }
            Err(error) => {
                warn_once!("a peer cannot reach this process's memory by RDMA: {error}");
                Note { kind: Note::REFUSED, ..note }
            }
        };
        self.tell(stations, answer)
    }

    /// The index of the lane between `pair`, which is asked for if there is none.
    #[inline]
    pub fn lane(&mut self, stations: &mut Stations, pair: Pair) -> Result<usize> {
        match self.lanes.iter().position(|lane| lane.pair == pair) {
            Some(index) => Ok(index),
            None => self.open_lane(stations, pair),
        }
    }

    #[cold]
    fn open_lane(&mut self, stations: &mut Stations, pair: Pair) -> Result<usize> {
        self.last_serial = self.last_serial % (Stamp::SERIALS - 2) + 1;
        let role = if self.outbox.is_some() { Role::Gets } else { Role::OneSided };
        let queue = Queue::new(stations, pair.ours, role, self.peer, self.last_serial)?;
        let (origin_port, target_port) = (pair.ours as u8, pair.theirs as u8);
        let (serial, end) = (self.last_serial.into(), queue.end);
        self.tell(
            stations,
            Note { kind: Note::OPEN, origin_port, target_port, unused: 0, serial, end },
        )?;
        let max_message = stations.ports[pair.ours].max_message.min(stations.settings.verbs_chunk);
        self.lanes.push(Lane::new(queue, pair, max_message));
        Ok(self.lanes.len() - 1)
    }

    /// Fails a lane's jobs. Unless only a key was wrong, its ports are not paired again.
    #[cold]
    pub fn end_lane(
        &mut self,
        stations: &mut Stations,
        index: usize,
        error: Error,
        ended: &mut Ended,
    ) {
        let lane = self.lanes.swap_remove(index);
        if error.kind() != ErrorKind::Access {
            self.bar(lane.pair, &error);
        }
        for mut job in lane.close(stations) {
            job.failure = Some(error.clone());
            self.finish(job, ended);
        }
    }

    #[cold]
    pub fn bar(&mut self, pair: Pair, error: &Error) {
        if self.outbox.is_some() {
            warn_once!("long messages from {} have lost a rail: {error}", self.peer);
        }
        self.pairing.bar(pair);
        self.trouble = Some(error.clone());
    }

    /// Reports the transfer of `job`, unless another of its stripes is still under way.
    #[inline]
    pub fn finish(&mut self, job: Job, ended: &mut Ended) {
        let mut jobs = self.lanes.iter_mut().flat_map(|lane| &mut lane.jobs);
        match job.stripe_of.and_then(|whole| jobs.find(|other| other.stripe_of == Some(whole))) {
            Some(other) => other.failure = job.failure,
            None => {
                ended.push_back((self.peer, job.transfer.ticket, job.failure.map_or(Ok(()), Err)))
            }
        }
    }

    /// Ends all its connections.
    pub fn close(mut self, stations: &mut Stations) {
        self.stop_listening(stations);
        self.outbox.into_iter().for_each(|outbox| outbox.close(stations));
        self.lanes.into_iter().for_each(|lane| drop(lane.close(stations)));
    }
}
