//! A swap of details that differ for each peer, such as the number of a queue pair.
//!
//! A [`Card`](crate::Card) is the same for all peers. A backend that needs more starts an exchange
//! in `attach`, advances it in `poll`, and refuses sends until it is over.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use crate::{Contact, Descriptor, Error, ErrorKind, Result};

/// Rounds in which both ends of a contact send the same number of bytes. It never blocks.
///
/// Its descriptor turns readable when [`Exchange::receive`] may get further.
#[derive(Debug)]
pub struct Exchange {
    socket: Arc<Descriptor>,
    received: Vec<u8>,
}

impl Exchange {
    /// The most bytes that may be sent ahead of the peer's reading.
    pub const MAX_BYTES: usize = 2048;

    /// An exchange over the socket of `contact`.
    pub fn new(contact: &Contact) -> Result<Self> {
        let none = || Error::new(ErrorKind::Invalid, "an endpoint has no socket to itself");
        Ok(Self { socket: contact.socket.clone().ok_or_else(none)?, received: Vec::new() })
    }

    /// Sends our part of a round.
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let (socket, flags) = (self.socket.as_raw_fd(), libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
        // SAFETY: the slice is readable.
        match unsafe { libc::send(socket, bytes.as_ptr().cast(), bytes.len(), flags) } {
            sent if sent == bytes.len() as isize => Ok(()),
            -1 => Err(broken(io::Error::last_os_error())),
            _ => Err(broken(io::ErrorKind::WriteZero.into())),
        }
    }

    /// The peer's part of a round, once all `N` bytes of it have come.
    pub fn receive<const N: usize>(&mut self) -> Result<Option<[u8; N]>> {
        let mut bytes = [0; N];
        let (socket, missing) = (self.socket.as_raw_fd(), N.saturating_sub(self.received.len()));
        // SAFETY: the array has room for `missing` bytes.
        match unsafe { libc::recv(socket, bytes.as_mut_ptr().cast(), missing, libc::MSG_DONTWAIT) }
        {
            0 => return Err(broken(io::ErrorKind::UnexpectedEof.into())),
            -1 => match io::Error::last_os_error() {
                cause if cause.kind() == io::ErrorKind::WouldBlock => {}
                cause => return Err(broken(cause)),
            },
            count => self.received.extend(&bytes[..count as usize]),
        }
        Ok(self.received[..].try_into().ok().inspect(|_| self.received.clear()))
    }
}

impl AsFd for Exchange {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn broken(cause: io::Error) -> Error {
    Error::new(ErrorKind::PeerLost, format_args!("the connection broke during set-up: {cause}"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::{Card, Peer};

    #[test]
    fn round_comes_whole_and_a_hang_up_is_an_error() {
        let [mut left, mut right] = <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
            let (card, socket) = (Card::default(), Some(Arc::new(Descriptor::new(socket))));
            let contact = Contact { card, known_as: Peer::from_number(1), socket, process: None };
            Exchange::new(&contact).unwrap()
        });
        left.send(b"ab").unwrap();
        assert_eq!(right.receive::<3>().unwrap(), None);
        left.send(b"cd").unwrap();
        drop(left);
        assert_eq!(right.receive().unwrap(), Some(*b"abc"));
        assert_eq!(right.receive().unwrap(), Some(*b"d"));
        assert_eq!(right.receive::<1>().unwrap_err().kind(), ErrorKind::PeerLost);
    }
}
