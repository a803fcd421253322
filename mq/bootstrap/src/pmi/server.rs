//! The launcher's side of PMI, for ranks on this machine.
//!
//! It never blocks: a rank that does not read its replies loses its connection.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use super::{LINE_LIMIT, VALUE_LIMIT, field, send};

/// Something a rank did that the launcher must act on.
pub(crate) enum Event {
    /// It asked for the end of the job, with this status.
    Abort(i32),
    /// It sent this, which is not PMI.
    Nonsense(String),
}

#[derive(Default)]
struct Connection {
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    /// Between `init` and `finalize`.
    is_member: bool,
    in_barrier: bool,
}

/// The store and the barrier of one job.
pub(crate) struct Server {
    ranks: Vec<Connection>,
    store: HashMap<String, String>,
    in_barrier: usize,
}

impl Server {
    /// A server for `size` ranks, none connected yet.
    pub(crate) fn new(size: usize) -> Self {
        // Says that all ranks share one node, which MPICH asks before anything else.
        let mapping = ("PMI_process_mapping".to_owned(), format!("(vector,(0,1,{size}))"));
        let ranks = (0..size).map(|_| Connection::default()).collect();
        Self { ranks, store: HashMap::from([mapping]), in_barrier: 0 }
    }

    /// Makes a connection, and returns the end for `rank` to inherit.
    pub(crate) fn connect(&mut self, rank: usize) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        self.ranks[rank].socket = Some(ours);
        Ok(theirs)
    }

    /// The open connections, by rank.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = (usize, BorrowedFd<'_>)> {
        let ranks = self.ranks.iter().enumerate();
        ranks.filter_map(|(rank, connection)| Some((rank, connection.socket.as_ref()?.as_fd())))
    }

    /// Whether `rank` has joined the job and not yet left it.
    pub(crate) fn is_member(&self, rank: usize) -> bool {
        self.ranks[rank].is_member
    }

    /// Whether other ranks are in a barrier that `rank` has not entered.
    pub(crate) fn is_awaited(&self, rank: usize) -> bool {
        self.in_barrier > 0 && !self.ranks[rank].in_barrier
    }

    /// Answers what `rank` has sent.
    pub(crate) fn serve(&mut self, rank: usize) -> Option<Event> {
        let connection = &mut self.ranks[rank];
        let mut bytes = [0; LINE_LIMIT];
        match connection.socket.as_ref()?.read(&mut bytes) {
            Ok(read @ 1..) => connection.unread.extend(&bytes[..read]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => connection.socket = None,
        }
        while let Some(end) = self.ranks[rank].unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = self.ranks[rank].unread.drain(..=end).collect();
            if let Some(event) = self.answer(rank, &String::from_utf8_lossy(&line)) {
                self.ranks[rank].socket = None;
                return Some(event);
            }
        }
        (self.ranks[rank].unread.len() > LINE_LIMIT).then(|| {
            self.ranks[rank].socket = None;
            Event::Nonsense("a line with no end".to_owned())
        })
    }

    fn answer(&mut self, rank: usize, line: &str) -> Option<Event> {
        let reply = match (field(line, "cmd").unwrap_or(""), field(line, "key")) {
            ("init", _) => {
                self.ranks[rank].is_member = true;
                "response_to_init pmi_version=1 pmi_subversion=1 rc=0".to_owned()
            }
            ("finalize", _) => {
                self.ranks[rank].is_member = false;
                "finalize_ack".to_owned()
            }
            ("get_maxes", _) => {
                format!("maxes kvsname_max=256 keylen_max=64 vallen_max={VALUE_LIMIT}")
            }
            ("get_appnum", _) => "appnum appnum=0".to_owned(),
            ("get_universe_size", _) => format!("universe_size size={}", self.ranks.len()),
            ("get_my_kvsname", _) => format!("my_kvsname kvsname=halyard-{}", std::process::id()),
            ("put", Some(key)) => {
                self.store.insert(key.to_owned(), field(line, "value").unwrap_or("").to_owned());
                "put_result rc=0 msg=success".to_owned()
            }
            ("get", Some(key)) => match self.store.get(key) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".to_owned(),
            },
            ("barrier_in", _) if !self.ranks[rank].in_barrier => {
                self.enter_barrier(rank);
                return None;
            }
            ("abort", _) => {
                let code = field(line, "exitcode").and_then(|code| code.parse().ok());
                return Some(Event::Abort(code.unwrap_or(1)));
            }
            _ => return Some(Event::Nonsense(format!("{:?}", line.trim()))),
        };
        self.ranks[rank].reply(&reply);
        None
    }

    fn enter_barrier(&mut self, rank: usize) {
        self.ranks[rank].in_barrier = true;
        self.in_barrier += 1;
        if self.in_barrier == self.ranks.len() {
            self.in_barrier = 0;
            for connection in &mut self.ranks {
                connection.in_barrier = false;
                connection.reply("barrier_out");
            }
        }
    }
}

impl Connection {
    fn reply(&mut self, reply: &str) {
        self.socket.take_if(|socket| send(socket, &format!("cmd={reply}")).is_err());
    }
}
