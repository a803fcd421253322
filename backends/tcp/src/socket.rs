//! The system calls on a connection, over spans, which need not be initialised.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use halyard_hal::{Descriptor, Span};
use nix::errno::Errno;

pub struct Socket(pub Arc<Descriptor>);

impl Socket {
    /// Sends what there is room for of the two spans, and says how much that was.
    #[inline]
    pub fn write(&self, spans: [Span; 2]) -> io::Result<usize> {
        let (socket, flags) = (self.0.as_raw_fd(), libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
        // SAFETY: the kernel only reads the spans, and checks their addresses.
        moved(unsafe {
            match spans {
                [only, rest] if rest.is_empty() => {
                    libc::send(socket, only.address().cast(), only.len(), flags)
                }
                _ => libc::sendmsg(socket, &message(&mut spans.map(vector)), flags),
            }
        })
    }

    /// Fills the spans with what has come, and says how much that was. The end is an error.
    ///
    /// # Safety
    /// The spans are writable.
    #[inline]
    pub unsafe fn read(&self, spans: [Span; 2]) -> io::Result<usize> {
        let (socket, flags) = (self.0.as_raw_fd(), libc::MSG_DONTWAIT);
        // SAFETY: the caller's promise.
        let result = unsafe {
            match spans {
                [first, only] if first.is_empty() => {
                    libc::recv(socket, only.address().cast(), only.len(), flags)
                }
                _ => libc::recvmsg(socket, &mut message(&mut spans.map(vector)), flags),
            }
        };
        if result == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { moved(result) }
    }

    /// Lets the kernel join small writes while one is unacknowledged, or sends what it holds.
    pub fn hold(&self, hold: bool) {
        self.set(libc::TCP_NODELAY, i32::from(!hold));
    }

    /// Acknowledges what has come now, and not up to 40 ms later.
    pub fn acknowledge(&self) {
        self.set(libc::TCP_QUICKACK, 1);
        // Later ones are delayed again, so that the sender goes on joining.
        self.set(libc::TCP_QUICKACK, 0);
    }

    /// Bytes that have come and not been read.
    pub fn unread(&self) -> usize {
        self.count(libc::FIONREAD)
    }

    /// Bytes that were written and not yet acknowledged.
    pub fn unacknowledged(&self) -> usize {
        self.count(libc::TIOCOUTQ)
    }

    fn set(&self, option: i32, value: i32) {
        let (value, length) = ((&raw const value).cast(), size_of::<i32>() as libc::socklen_t);
        // SAFETY: the option is one integer.
        unsafe { libc::setsockopt(self.0.as_raw_fd(), libc::IPPROTO_TCP, option, value, length) };
    }

    fn count(&self, request: libc::Ioctl) -> usize {
        let mut count = 0i32;
        // SAFETY: the request writes one integer.
        unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut count) };
        count as usize
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn vector(span: Span) -> libc::iovec {
    libc::iovec { iov_base: span.address().cast(), iov_len: span.len() }
}

fn message(vectors: &mut [libc::iovec; 2]) -> libc::msghdr {
    // SAFETY: zeros are a valid, empty message header.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), 2);
    message
}

#[inline]
fn moved(result: isize) -> io::Result<usize> {
    match Errno::result(result) {
        Ok(count) => Ok(count as usize),
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
        Err(cause) => Err(cause.into()),
    }
}
