//! Collective steps among the hosts, over the proxy's endpoint. Each ends by a deadline.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use halyard::{ActiveMessage, Error, ErrorKind, Result};

use crate::proxy::Chores;

/// The first byte of what [`Ranks::share`] sends.
const SUCCEEDED: u8 = 0;
const UNSUPPORTED: u8 = 1;
const FAILED: u8 = 2;

/// The way to the other ranks' hosts.
pub struct Ranks {
    pub rank: usize,
    chores: Chores,
    /// What each rank has sent, with its round as the handler. A lost rank's is hung up.
    inboxes: Vec<Receiver<ActiveMessage>>,
    round: Cell<u32>,
    pub timeout: Duration,
}

impl Ranks {
    pub fn new(
        rank: usize,
        chores: Chores,
        inboxes: Vec<Receiver<ActiveMessage>>,
        timeout: Duration,
    ) -> Self {
        Self { rank, chores, inboxes, round: Cell::new(0), timeout }
    }

    pub fn all_gather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.gather(mine, self.timeout)?.into_iter().collect()
    }

    /// An all-gather in which one rank's failure is everyone's.
    pub fn share(&self, mine: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let message = match &mine {
            Ok(bytes) => [&[SUCCEEDED], &bytes[..]].concat(),
            Err(error) => {
                let class =
                    if error.kind() == ErrorKind::Unsupported { UNSUPPORTED } else { FAILED };
                [&[class], error.to_string().as_bytes()].concat()
            }
        };
        let all = self.all_gather(&message);
        mine?;
        let open = |(rank, message): (usize, Vec<u8>)| {
            let (kind, rest) = match message.split_first() {
                Some((&SUCCEEDED, bytes)) => return Ok(bytes.to_vec()),
                Some((&UNSUPPORTED, rest)) => (ErrorKind::Unsupported, rest),
                _ => (ErrorKind::Unreachable, message.get(1..).unwrap_or_default()),
            };
            Err(Error::new(kind, format_args!("rank {rank}: {}", String::from_utf8_lossy(rest))))
        };
        all?.into_iter().enumerate().map(open).collect()
    }

    /// Keeps `mine` only if every rank's is a success.
    pub fn agree<T>(&self, mine: Result<T>) -> Result<T> {
        self.share(mine.as_ref().map(|_| Vec::new()).map_err(Error::clone)).and(mine)
    }

    /// Waits until each rank has called it or is lost.
    pub fn meet_survivors(&self, timeout: Option<Duration>) -> Result<()> {
        let answers = self.gather(&[], timeout.unwrap_or(self.timeout))?;
        let mut errors = answers.into_iter().filter_map(Result::err);
        errors.find(|error| error.kind() != ErrorKind::PeerLost).map_or(Ok(()), Err)
    }

    fn gather(&self, mine: &[u8], timeout: Duration) -> Result<Vec<Result<Vec<u8>>>> {
        let (round, bytes) = (self.round.replace(self.round.get().wrapping_add(1)), mine.to_vec());
        self.chores.run(move |proxy| proxy.send_to_others(round, &bytes))?;
        let start = Instant::now();
        let answer = |(rank, inbox): (usize, &Receiver<ActiveMessage>)| {
            if rank == self.rank {
                return Ok(mine.to_vec());
            }
            loop {
                let (kind, what) = match inbox.recv_timeout(timeout.saturating_sub(start.elapsed()))
                {
                    Ok(message) if message.handler == round => return Ok(message.payload),
                    // The late answer to a round that timed out.
                    Ok(_) => continue,
                    Err(RecvTimeoutError::Timeout) => (
                        ErrorKind::TimedOut,
                        format!("did not join a collective call in {timeout:?}"),
                    ),
                    Err(_) => (ErrorKind::PeerLost, "has died, closed or cannot be reached".into()),
                };
                return Err(Error::new(kind, format_args!("rank {rank} {what}")));
            }
        };
        Ok(self.inboxes.iter().enumerate().map(answer).collect())
    }
}
