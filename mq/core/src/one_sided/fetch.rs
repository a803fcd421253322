//! Asks a local peer's service thread for a descriptor that the peer has offered with a GPU message.

use std::io;
use std::os::fd::AsFd;

use halyard_hal::{Descriptor, Error, ErrorKind, Peer, Result, Span};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use zerocopy::IntoBytes;

use super::Domain;
use super::stream::Stream;
use super::wire::{DESCRIPTOR, Reply, Request};

impl Domain {
    /// Waits for the descriptor of `token`, or for the peer to hang up.
    pub(crate) fn fetch_descriptor(&self, peer: Peer, token: u64) -> Result<Descriptor> {
        let channel = self.0.service.open_channel(peer, None)?;
        let mut stream = Stream::new(channel.socket, channel.local);
        let mut ask = || {
            // SAFETY: an empty span is readable.
            unsafe { stream.push(Request::question(DESCRIPTOR, token).as_bytes(), Span::of(&[])) }?;
            while stream.peek::<Reply>().is_none() {
                stream.flush()?;
                let events =
                    if stream.is_flushed() { PollFlags::POLLIN } else { PollFlags::POLLOUT };
                _ = poll(&mut [PollFd::new(stream.socket.as_fd(), events)], PollTimeout::NONE);
                stream.receive()?;
            }
            io::Result::Ok(stream.passed.take())
        };
        let none = "its owner could not export it, or the limit on open files is reached";
        ask().map_err(|cause| self.0.service.loss(peer, &cause))?.ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format_args!("no descriptor came: {none}"))
        })
    }
}
