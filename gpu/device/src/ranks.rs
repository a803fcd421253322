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

/// Stands for the round in a rank's last message.
const CLOSING: u32 = u32::MAX;

/// The way to the other ranks' hosts.
pub struct Ranks {
    pub rank: usize,
    chores: Chores,
    /// What each rank has sent, with its round as the handler. A lost rank's is hung up.
    inboxes: Vec<Receiver<ActiveMessage>>,
    /// Whose last message has come.
    closing: Vec<Cell<bool>>,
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
        let closing = vec![Cell::new(false); inboxes.len()];
        Self { rank, chores, inboxes, closing, round: Cell::new(0), timeout }
    }

    pub fn all_gather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.gather(self.next_round(), mine, self.timeout)?.into_iter().collect()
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

    /// Waits until each rank has called it, or is closing or lost.
    pub fn meet_survivors(&self) -> Result<()> {
        self.meet(self.next_round(), self.timeout)
    }

    /// Fails the others' all-gathers from now on, and waits until each is closing too or lost.
    pub fn take_leave(&self, timeout: Duration) -> Result<()> {
        self.meet(CLOSING, timeout)
    }

    fn next_round(&self) -> u32 {
        self.round.replace((self.round.get() + 1) % CLOSING)
    }

    fn meet(&self, round: u32, timeout: Duration) -> Result<()> {
        let mut errors = self.gather(round, &[], timeout)?.into_iter().filter_map(Result::err);
        errors.find(|error| error.kind() != ErrorKind::PeerLost).map_or(Ok(()), Err)
    }

    fn gather(&self, round: u32, mine: &[u8], timeout: Duration) -> Result<Vec<Result<Vec<u8>>>> {
        let (start, bytes) = (Instant::now(), mine.to_vec());
        self.chores.run(move |proxy| proxy.send_to_others(round, &bytes))?;
        let answer = |rank| match rank == self.rank {
            true => Ok(mine.to_vec()),
            false => self.hear(rank, round, start, timeout),
        };
        let answers = Vec::from_iter((0..self.inboxes.len()).map(answer));
        if answers.iter().any(Result::is_err) {
            // A proxy that stops hangs up on every rank, and none of them is to blame.
            self.chores.run(|proxy| proxy.check())??;
        }
        Ok(answers)
    }

    fn hear(&self, rank: usize, round: u32, start: Instant, timeout: Duration) -> Result<Vec<u8>> {
        let (kind, what) = loop {
            if self.closing[rank].get() {
                break (ErrorKind::PeerLost, "has closed".into());
            }
            match self.inboxes[rank].recv_timeout(timeout.saturating_sub(start.elapsed())) {
                Ok(message) if message.handler == round => return Ok(message.payload),
                // Any other is of a round that timed out here, or that this rank has closed before.
                Ok(message) => self.closing[rank].set(message.handler == CLOSING),
                Err(RecvTimeoutError::Timeout) => {
                    let what = format!("did not join a collective call in {timeout:?}");
                    break (ErrorKind::TimedOut, what);
                }
                Err(_) => {
                    break (ErrorKind::PeerLost, "has died, closed or cannot be reached".into());
                }
            }
        };
        Err(Error::new(kind, format_args!("rank {rank} {what}")))
    }
}
