//! The connections to one peer. The engine's frames keep to the first, and so keep their order.

use std::io;
use std::time::{Duration, Instant};

use halyard_hal::{Error, Payload, Peer, Sink, Span};

use crate::reader::Reader;
use crate::socket::Socket;
use crate::transfers::{Delivery, Regions, Transfers};
use crate::wire::Head;
use crate::writer::Writer;

/// How much to read blindly when a piece may come next, since it would then need a copy.
const CAUTIOUS_READ: usize = 2 << 10;
/// Reads or writes of one connection in one poll.
const TURNS: usize = 4;
/// How long a sender's burst may gather before we ask for it. An acknowledgement at once would
/// fetch a frame or two, and keep the sender from its socket for as long as sending them alone.
const GATHERING: Duration = Duration::from_micros(30);

pub struct Rail {
    pub socket: Socket,
    pub writer: Writer,
    reader: Reader,
}

/// Why a link carries nothing more.
pub enum End {
    /// The connection is gone. The service thread sees that too, and knows better why.
    HungUp,
    /// The engine has yet to hear of this.
    Fault(Error),
    /// It has been told of a fault.
    Reported,
}

impl From<io::Error> for End {
    fn from(cause: io::Error) -> Self {
        match cause.raw_os_error() {
            Some(libc::EFAULT | libc::ENOMEM | libc::ENOBUFS | libc::EINVAL) => {
                Self::Fault(Error::system("move a message over TCP", cause))
            }
            _ => Self::HungUp,
        }
    }
}

/// What all links share.
#[derive(Default)]
pub struct Common {
    /// Holds one frame being sent, or one read's worth of those being received.
    pub buffer: Vec<u8>,
    pub regions: Regions,
    pub bytes_in_place: u64,
    pub bytes_on_other_rails: u64,
}

pub struct Link {
    peer: Peer,
    pub rails: Vec<Rail>,
    pub transfers: Transfers,
    pub end: Option<End>,
    /// Whether it is on the endpoint's list of links that the next poll must visit.
    pub listed: bool,
    /// The rail that gets the next piece, if it has room.
    turn: usize,
    /// When to acknowledge a frame behind which the peer's kernel may be holding others.
    acknowledge_at: Option<Instant>,
}

impl Link {
    pub fn new(peer: Peer) -> Self {
        Self {
            peer,
            rails: Vec::new(),
            transfers: Transfers::default(),
            end: None,
            listed: false,
            turn: 0,
            acknowledge_at: None,
        }
    }

    pub fn add_rail(&mut self, socket: Socket) {
        self.rails.reserve_exact(1);
        self.rails.push(Rail { socket, writer: Writer::default(), reader: Reader::default() });
    }

    /// Keeps the first reason for the link's end, unless a fault follows a hang-up.
    #[cold]
    pub fn stop(&mut self, end: impl Into<End>) {
        if let None | Some(End::HungUp) = self.end {
            self.end = Some(end.into());
        }
    }

    /// Whether the next poll has something to do here even if nothing comes.
    #[inline]
    pub fn needs_visit(&self) -> bool {
        let busy = |rail: &Rail| !rail.writer.is_idle() || rail.writer.is_holding();
        let owing = self.transfers.is_owing() || self.acknowledge_at.is_some();
        self.end.is_some() || owing || self.rails.iter().any(busy)
    }

    #[inline]
    pub fn has_room(&mut self) -> bool {
        let rail = &mut self.rails[0];
        self.end.is_none()
            && rail.writer.has_room(&rail.socket).map_err(|it| self.stop(it)) == Ok(true)
    }

    #[inline]
    pub fn send(&mut self, head: &Head, parts: [Payload<'_>; 2]) {
        let rail = &mut self.rails[0];
        if let Err(cause) = rail.writer.send(&rail.socket, head, parts) {
            self.stop(cause);
        }
    }

    /// Asks for the frames that the peer's kernel holds, if that is due or we are about to sleep.
    pub fn acknowledge(&mut self, sleeping: bool) {
        if self.acknowledge_at.take_if(|due| sleeping || Instant::now() >= *due).is_some() {
            self.rails[0].socket.acknowledge();
        }
    }

    /// Writes some of what waits, and says whether any was written.
    pub fn push(&mut self, common: &mut Common) -> io::Result<bool> {
        self.acknowledge(false);
        let (mut moved, mut stuck) = (false, 0);
        for _ in 0..TURNS * self.rails.len() {
            self.turn = (self.turn + 1) % self.rails.len();
            let Rail { socket, writer, .. } = &mut self.rails[self.turn];
            writer.release(socket);
            if let Some(piece) = writer.is_idle().then(|| self.transfers.next_piece()).flatten() {
                common.bytes_on_other_rails +=
                    if self.turn > 0 { piece.head.length() as u64 } else { 0 };
                writer.lend(piece);
            }
            let written = writer.flush(socket)?;
            moved |= written > 0;
            stuck = if written > 0 && writer.is_idle() { 0 } else { stuck + 1 };
            if stuck == self.rails.len() {
                break;
            }
        }
        Ok(moved)
    }

    /// Delivers some of what has come on a rail, and says how many bytes that was.
    #[inline]
    pub fn pull(&mut self, rail: usize, common: &mut Common, sink: &mut impl Sink) -> usize {
        if let Some(End::Fault(_) | End::Reported) = self.end {
            return 0;
        }
        let mut total = 0;
        if let Err(end) = self.read(rail, common, sink, &mut total) {
            self.stop(end);
        }
        total
    }

    #[inline]
    fn read(
        &mut self,
        rail: usize,
        common: &mut Common,
        sink: &mut impl Sink,
        total: &mut usize,
    ) -> Result<(), End> {
        let Rail { socket, reader, .. } = &mut self.rails[rail];
        let mut delivery = Delivery::new(self.peer, sink, &mut self.transfers, &common.regions);
        for _ in 0..TURNS {
            let room = reader.room();
            let blind = match (delivery.transfers.is_asking(), room.is_empty()) {
                (true, false) => Head::BYTES,
                (true, true) => CAUTIOUS_READ,
                (false, _) => common.buffer.len(),
            };
            // SAFETY: the reader vouches for its room, and the buffer is ours.
            let count = unsafe { socket.read([room, Span::of_mut(&mut common.buffer[..blind])]) }?;
            let landed = count.min(room.len());
            *total += count;
            common.bytes_in_place += landed as u64;
            reader
                .consume(landed, &common.buffer[..count - landed], &mut delivery)
                .map_err(End::Fault)?;
            if count < room.len() + blind || delivery.paused {
                break;
            }
        }
        if delivery.holding {
            self.acknowledge_at = Some(Instant::now() + GATHERING);
        }
        Ok(())
    }

    /// Delivers all that has come by now.
    pub fn drain(&mut self, common: &mut Common, sink: &mut impl Sink) {
        for rail in (0..self.rails.len()).rev() {
            let mut left = self.rails[rail].socket.unread();
            while left > 0 {
                left = match self.pull(rail, common, sink) {
                    0 => 0,
                    count => left.saturating_sub(count),
                };
            }
        }
    }
}
