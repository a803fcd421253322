//! A buffered, nonblocking stream socket, for both ends of a channel.
//!
//! Its buffers start empty and grow with use. The callers bound them: neither end queues more
//! while [`Stream::is_congested`], and no message is longer than a chunk and its header.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use halyard_hal::{Descriptor, Span, cpu};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::sys::socket::{setsockopt, sockopt::SndBuf};
use zerocopy::FromBytes;

use super::wire::CHUNK;

const SMALLEST_INBOX: usize = 1024;
const LARGEST_INBOX: usize = 4 * CHUNK;
/// A payload this long is worth a system call of its own, to save copying it.
const SEND_IN_PLACE: usize = 8 << 10;
/// Enough that a long transfer goes on while the other end is being woken.
const LOCAL_SOCKET_BYTES: usize = 8 * CHUNK;
const SEND_FLAGS: libc::c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// The bytes that a nonblocking call moved.
fn moved(result: nix::Result<usize>) -> io::Result<usize> {
    match result {
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
        result => Ok(result?),
    }
}

#[derive(Debug)]
pub(super) struct Stream {
    pub socket: Arc<Descriptor>,
    /// The last descriptor that arrived.
    pub passed: Option<Descriptor>,
    /// Holds unread bytes from `read` to `filled`.
    inbox: Vec<u8>,
    read: usize,
    filled: usize,
    outbox: Vec<u8>,
}

impl Stream {
    pub fn new(socket: Arc<Descriptor>, local: bool) -> Self {
        // TCP sizes its own buffers. The kernel may grant less, which only costs speed.
        if local {
            let _ = setsockopt(&*socket, SndBuf, &LOCAL_SOCKET_BYTES);
        }
        Self { socket, passed: None, inbox: Vec::new(), read: 0, filled: 0, outbox: Vec::new() }
    }

    /// Reads what has arrived, and says whether that was anything. The stream's end is an error.
    /// Call it only when no whole message is left.
    pub fn receive(&mut self) -> io::Result<bool> {
        let was_full = self.filled == self.inbox.len();
        self.inbox.copy_within(self.read..self.filled, 0);
        (self.read, self.filled) = (0, self.filled - self.read);
        if was_full {
            self.inbox.resize((4 * self.inbox.len()).clamp(SMALLEST_INBOX, LARGEST_INBOX), 0);
        }
        let mut room = [IoSliceMut::new(&mut self.inbox[self.filled..])];
        let mut control = [0; 64];
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        let socket = self.socket.as_raw_fd();
        let message = match recvmsg::<()>(socket, &mut room, Some(&mut control), flags) {
            Ok(message) if message.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(message) => message,
            Err(errno) => return moved(Err(errno)).map(|_| false),
        };
        for control in message.cmsgs().into_iter().flatten() {
            if let ControlMessageOwned::ScmRights(files) = control {
                for file in files {
                    // SAFETY: the kernel has just opened it for us.
                    self.passed = Some(Descriptor::new(unsafe { OwnedFd::from_raw_fd(file) }));
                }
            }
        }
        self.filled += message.bytes;
        Ok(true)
    }

    /// The next message's header, if that has arrived.
    pub fn peek<Header: FromBytes>(&self) -> Option<Header> {
        Header::read_from_prefix(&self.inbox[self.read..self.filled]).ok().map(|(header, _)| header)
    }

    /// Takes the next message, if its header and `length` bytes of payload have arrived. The
    /// payload is valid until the next receive.
    pub fn take<Header>(&mut self, length: usize) -> Option<Span> {
        let start = self.read + size_of::<Header>();
        let payload = Span::of(self.inbox[..self.filled].get(start..start + length)?);
        self.read = start + length;
        Some(payload)
    }

    /// Queues a message. The payload is free again when this returns.
    ///
    /// # Safety
    /// `payload` is readable.
    pub unsafe fn push(&mut self, header: &[u8], mut payload: Span) -> io::Result<()> {
        self.outbox.extend_from_slice(header);
        if payload.len() >= SEND_IN_PLACE {
            // SAFETY: the caller's promise.
            let sent = unsafe { self.send_outbox_and(payload) }?;
            payload = payload.part(sent, usize::MAX);
        }
        self.outbox.reserve(payload.len());
        let end = self.outbox.len();
        // SAFETY: the caller's promise, and there is room. Others may be writing the payload, so
        // it is not made a slice.
        unsafe {
            cpu::copy(payload.address(), self.outbox.as_mut_ptr().add(end), payload.len());
            self.outbox.set_len(end + payload.len());
        }
        Ok(())
    }

    /// Sends a short message with a descriptor. The peer must have read all that came before.
    pub fn pass(&mut self, header: &[u8], payload: &[u8], file: &Descriptor) -> io::Result<()> {
        if !self.is_flushed() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.outbox.extend(header.iter().chain(payload));
        let files: [RawFd; 1] = [file.as_fd().as_raw_fd()];
        let (bytes, control) = ([IoSlice::new(&self.outbox)], [ControlMessage::ScmRights(&files)]);
        let flags = MsgFlags::from_bits_retain(SEND_FLAGS);
        // If the descriptor cannot travel, the message goes without it and the peer falls back.
        let sent = sendmsg::<()>(self.socket.as_raw_fd(), &bytes, &control, flags, None);
        self.outbox.drain(..sent.unwrap_or(0));
        Ok(())
    }

    /// Sends what the socket will take, and says whether that was anything.
    pub fn flush(&mut self) -> io::Result<bool> {
        let before = self.outbox.len();
        if before > 0 {
            // SAFETY: an empty span is readable.
            unsafe { self.send_outbox_and(Span::of(&[])) }?;
        }
        Ok(self.outbox.len() < before)
    }

    /// Returns how much of `payload` went too.
    unsafe fn send_outbox_and(&mut self, payload: Span) -> io::Result<usize> {
        let mut parts = [Span::of(&self.outbox), payload]
            .map(|part| libc::iovec { iov_base: part.address().cast(), iov_len: part.len() });
        // SAFETY: all zeros is an empty message, and both parts are readable.
        let sent = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
            libc::sendmsg(self.socket.as_raw_fd(), &message, SEND_FLAGS)
        };
        let sent = moved(Errno::result(sent).map(|sent| sent as usize))?;
        let queued = sent.min(self.outbox.len());
        self.outbox.drain(..queued);
        Ok(sent - queued)
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    pub fn is_congested(&self) -> bool {
        self.outbox.len() >= CHUNK
    }
}
