//! A rank's side of PMI.
//!
//! Values are short text, so bytes travel in hexadecimal, in pieces under numbered keys. Each piece
//! ends with a mark that says whether another follows.

use std::env;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, PoisonError};

use halyard_hal::{Descriptor, Error, ErrorKind, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};

use super::{LINE_LIMIT, VALUE_LIMIT, field, send};
use crate::job::Launcher;

const MORE: char = '+';
const LAST: char = '.';

/// Room left in a line for the request around a value: MPICH reads at most 1024 bytes in all.
const REQUEST_ROOM: usize = 256;

/// How long an aborting rank lets the launcher act. If it exited first, the ranks that saw it die
/// would abort too, and the job might get their status.
const ABORT_MILLISECONDS: u16 = 20_000;

/// Whether the environment names a PMI socket.
pub(crate) fn is_offered() -> bool {
    env::var_os("PMI_FD").is_some()
}

/// Whether that socket is really open in this process.
pub(crate) fn is_connected() -> bool {
    inherited_socket().is_ok()
}

fn number<T: std::str::FromStr>(name: &str) -> Result<T> {
    let text = env::var(name).unwrap_or_default();
    text.parse().map_err(|_| {
        Error::new(ErrorKind::Setting, format!("{name}: the launcher set \"{text}\", not a number"))
    })
}

fn inherited_socket() -> Result<RawFd> {
    let descriptor = number("PMI_FD")?;
    if nix::sys::socket::getpeername::<nix::sys::socket::SockaddrStorage>(descriptor).is_err() {
        let message = format!(
            "PMI_FD: descriptor {descriptor} is not a socket to the launcher; a wrapper may have \
             closed it, or unset PMI_FD to run alone"
        );
        return Err(Error::new(ErrorKind::Setting, message));
    }
    Ok(descriptor)
}

/// A connection to the launcher.
pub(crate) struct Client {
    socket: Descriptor,
    /// Keeps a reply with its request.
    turn: Mutex<()>,
    rank: usize,
    store: String,
    piece_bytes: usize,
}

impl Client {
    /// Greets the launcher, and returns the rank and the job's size too. Call it once.
    pub(crate) fn connect() -> Result<(Self, usize, usize)> {
        let (rank, size) = (number("PMI_RANK")?, number("PMI_SIZE")?);
        // SAFETY: the launcher left this socket open for the one PMI client of the process.
        let socket = Descriptor::new(unsafe { OwnedFd::from_raw_fd(inherited_socket()?) });
        fcntl(&socket, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))
            .map_err(|cause| Error::system("take over the launcher's socket", cause))?;
        let mut client =
            Self { socket, turn: Mutex::new(()), rank, store: String::new(), piece_bytes: 0 };
        client.ask("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")?;

        let limits = client.ask("cmd=get_maxes", "maxes")?;
        let limit = field(&limits, "vallen_max").and_then(|text| text.parse::<usize>().ok());
        let limit = limit.filter(|&limit| limit >= 4).ok_or_else(|| nonsense(&limits))?;
        client.piece_bytes = (limit.min(VALUE_LIMIT - REQUEST_ROOM) - 2) / 2;

        let store = client.ask("cmd=get_my_kvsname", "my_kvsname")?;
        client.store = field(&store, "kvsname").ok_or_else(|| nonsense(&store))?.to_owned();
        Ok((client, rank, size))
    }

    fn ask(&self, request: &str, expected: &str) -> Result<String> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        send(&self.socket, request).map_err(|_| gone())?;
        let reply = self.read_line()?;
        if field(&reply, "cmd") != Some(expected) || field(&reply, "rc").is_some_and(|rc| rc != "0")
        {
            let command = field(request, "cmd").unwrap_or(request);
            let message = format!("the launcher answered PMI's {command} with {:?}", reply.trim());
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        Ok(reply)
    }

    fn read_line(&self) -> Result<String> {
        let (mut line, mut length) = ([0; LINE_LIMIT], 0);
        while !line[..length].ends_with(b"\n") && length < LINE_LIMIT {
            match nix::unistd::read(&self.socket, &mut line[length..]) {
                Ok(read @ 1..) => length += read,
                Err(nix::Error::EINTR) => {}
                Err(nix::Error::EAGAIN) => self.wait_readable(None),
                _ => return Err(gone()),
            }
        }
        Ok(String::from_utf8_lossy(&line[..length]).into_owned())
    }

    fn wait_readable(&self, milliseconds: Option<u16>) {
        _ = poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], milliseconds);
    }
}

impl Launcher for Client {
    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        let Self { store, rank, .. } = self;
        encode(value, self.piece_bytes).enumerate().try_for_each(|(index, piece)| {
            let request = format!("cmd=put kvsname={store} key={key}-{rank}-{index} value={piece}");
            self.ask(&request, "put_result").map(drop)
        })
    }

    fn fence(&self) -> Result<()> {
        self.ask("cmd=barrier_in", "barrier_out").map(drop)
    }

    fn get(&self, rank: usize, key: &str) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        for index in 0.. {
            let request = format!("cmd=get kvsname={} key={key}-{rank}-{index}", self.store);
            let reply = self.ask(&request, "get_result")?;
            let mark = field(&reply, "value").and_then(|piece| decode(piece, &mut value));
            if mark.ok_or_else(|| nonsense(&reply))? == LAST {
                break;
            }
        }
        Ok(value)
    }

    fn abort(&self, code: i32) {
        if send(&self.socket, &format!("cmd=abort exitcode={code}")).is_ok() {
            self.wait_readable(Some(ABORT_MILLISECONDS));
        }
    }

    fn leave(&self) {
        _ = self.ask("cmd=finalize", "finalize_ack");
    }
}

fn encode(value: &[u8], piece_bytes: usize) -> impl Iterator<Item = String> {
    let count = value.len().div_ceil(piece_bytes).max(1);
    (0..count).map(move |index| {
        let bytes = value[index * piece_bytes..].iter().take(piece_bytes);
        let mut piece: String = bytes.map(|byte| format!("{byte:02x}")).collect();
        piece.push(if index + 1 == count { LAST } else { MORE });
        piece
    })
}

/// Appends the bytes of `piece` to `value`, and returns its mark.
fn decode(piece: &str, value: &mut Vec<u8>) -> Option<char> {
    let digits = piece.strip_suffix([MORE, LAST])?;
    for at in (0..digits.len()).step_by(2) {
        value.push(u8::from_str_radix(digits.get(at..at + 2)?, 16).ok()?);
    }
    piece.chars().last()
}

fn gone() -> Error {
    Error::new(ErrorKind::PeerLost, "the launcher has closed its PMI connection")
}

fn nonsense(reply: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("cannot read the launcher's reply {:?}", reply.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_any_length_survive_being_cut_into_pieces() {
        for length in 0..20u8 {
            let value: Vec<u8> = (0..length).map(|index| index.wrapping_mul(37)).collect();
            let mut decoded = Vec::new();
            let marks: String =
                encode(&value, 4).map(|piece| decode(&piece, &mut decoded).unwrap()).collect();
            assert_eq!(decoded, value);
            assert_eq!(marks.trim_start_matches(MORE), ".");
        }
    }

    #[test]
    fn a_damaged_piece_is_refused() {
        for piece in ["", "00", "0.", "zz.", "é."] {
            assert_eq!(decode(piece, &mut Vec::new()), None, "{piece}");
        }
    }
}
