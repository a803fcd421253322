//! Side channels: authenticated streams whose far end the peer's service thread serves.

use std::sync::{Arc, mpsc};
use std::time::Instant;
use std::{fmt, io};

use halyard_hal::{Descriptor, Error, ErrorKind, Peer, Result};

use super::dial::Goal;
use super::line::Line;
use super::{News, Order, Shared, silence};

/// One end of a side channel.
pub(crate) struct Channel {
    /// A nonblocking stream socket.
    pub socket: Arc<Descriptor>,
    /// Whether it is a Unix socket, and so passes descriptors.
    pub local: bool,
    /// The process at the other end, if it is on this machine and visible from here.
    pub process: Option<u32>,
}

impl From<&Line> for Channel {
    fn from(line: &Line) -> Self {
        Self { socket: line.socket.clone(), local: line.local, process: line.process }
    }
}

/// What the accepted end of a channel waits for next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    /// Bytes to read. A new channel starts so.
    Read,
    /// Room to write.
    Write,
    /// Whichever of the two comes first.
    ReadOrWrite,
    /// Nothing: drop it.
    Close,
}

/// The accepted end of a channel, which the service thread drives and drops when it stops.
///
/// Calls must not block. They repeat while the socket stays ready, so each may do a bounded piece
/// of work. A socket that has hung up or failed is ready, and its reads and writes say so.
pub(crate) trait Served: Send {
    /// What it waited for has come.
    fn ready(&mut self) -> Next;
}

/// Makes the server for each channel that a peer opens.
pub(crate) type Factory = Box<dyn FnMut(Channel) -> Box<dyn Served> + Send>;

/// Reaches peers without the engine. It may outlive the service, whose peers are then unknown.
#[derive(Clone)]
pub(crate) struct Handle(pub(super) Arc<Shared>);

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

impl Handle {
    /// Opens a channel to `peer`, which may be this endpoint. A [`Served`] must not call it.
    ///
    /// It gives up at `deadline`, or after the connect timeout if that comes first.
    pub fn open_channel(&self, peer: Peer, deadline: Option<Instant>) -> Result<Channel> {
        if self.is_forked() {
            let why = "a forked child cannot use its parent's endpoint; open one of its own";
            return Err(Error::new(ErrorKind::Invalid, format_args!("cannot reach {peer}: {why}")));
        }
        let unknown = || Error::new(ErrorKind::Invalid, format_args!("{peer} is not known here"));
        let address = self.0.directory().address_of(peer).cloned().ok_or_else(unknown)?;
        let (answer, answered) = mpsc::channel();
        self.0.order(Order::Dial { peer, address, goal: Goal::Channel(answer, deadline) });
        answered.recv().unwrap_or_else(|_| {
            let why = format_args!("cannot reach {}: this endpoint is closed", self.describe(peer));
            Err(Error::new(ErrorKind::Invalid, why))
        })
    }

    /// The error for operations on a channel to `peer` that broke with `cause`.
    pub fn loss(&self, peer: Peer, cause: &io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidData, UnexpectedEof};
        let name = self.describe(peer);
        let is_silent = self.0.directory().is_silent(peer);
        let (kind, message) = match cause.kind() {
            InvalidData => {
                (ErrorKind::Protocol, format!("{name} sent a reply that makes no sense"))
            }
            _ if is_silent => {
                (ErrorKind::PeerLost, format!("{name} {}", silence::explain(self.0.link_timeout)))
            }
            UnexpectedEof | BrokenPipe | ConnectionReset => {
                (ErrorKind::PeerLost, format!("{name} has closed or died"))
            }
            _ => (ErrorKind::PeerLost, format!("lost the connection to {name}: {cause}")),
        };
        Error::new(kind, message)
    }

    /// Leaves the engine a [`News::Reminder`], unless one is waiting.
    pub fn remind(&self) {
        self.0.update(|directory| {
            if !directory.news.iter().any(|news| matches!(news, News::Reminder)) {
                directory.news.push(News::Reminder);
            }
        });
    }

    /// Whether this is a forked child of the process that has the service thread.
    pub fn is_forked(&self) -> bool {
        self.0.is_forked()
    }

    /// The peer's number, and where it runs once that is known.
    pub fn describe(&self, peer: Peer) -> String {
        self.0.directory().describe(peer)
    }
}
