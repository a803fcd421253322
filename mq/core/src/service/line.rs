//! A nonblocking connection during its handshake, which moves whole messages.
//!
//! It never reads past the message that it is asked for, since what follows is a backend's.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use halyard_hal::{Card, Contact, Descriptor};
use nix::errno::Errno;
use nix::sys::socket::sockopt::{PeerCredentials, TcpNoDelay};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg, setsockopt,
};
use nix::unistd::geteuid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::wire::Introduction;

/// How long to wait when the user has as many descriptors in flight as the kernel allows.
const CONGESTION_PAUSE: Duration = Duration::from_millis(5);

pub(super) struct Line {
    pub socket: Arc<Descriptor>,
    /// Whether it is a Unix socket.
    pub local: bool,
    /// The process at the other end, if we can see it.
    pub process: Option<u32>,
    /// When to repeat a send that was refused for a reason that epoll does not report the end of.
    pub resend: Option<Instant>,
    /// This process may open no more files, so a descriptor was dropped, or this one is the last.
    pub descriptor_dropped: bool,
    partial: Vec<u8>,
    descriptor: Option<Arc<Descriptor>>,
}

impl Line {
    /// Fails if `socket` is a Unix socket that leads to another user.
    pub fn new(socket: Descriptor, local: bool) -> io::Result<Self> {
        let mut process = None;
        if local {
            let credentials = getsockopt(&socket, PeerCredentials)?;
            let (theirs, ours) = (credentials.uid(), geteuid().as_raw());
            if theirs != ours {
                let why = format!("it belongs to user {theirs}, and this process to user {ours}");
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
            }
            // The kernel gives 0 for a process outside our PID namespace.
            process = u32::try_from(credentials.pid()).ok().filter(|&process| process != 0);
        } else {
            setsockopt(&socket, TcpNoDelay, &true)?;
        }
        Ok(Self {
            socket: Arc::new(socket),
            local,
            process,
            resend: None,
            descriptor_dropped: false,
            partial: Vec::new(),
            descriptor: None,
        })
    }

    /// Whether the other end is known to be our own user's. In a user namespace that does not map
    /// us, the kernel gives our id to every user.
    pub fn is_our_users(&self) -> bool {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let unmapped = read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534);
        let all_are_mapped = || read("/proc/self/uid_map").contains(&u32::MAX.to_string());
        self.local && (geteuid().as_raw() != unmapped || all_are_mapped())
    }

    /// Sends all of `message`, or none of it and fails with `WouldBlock`.
    pub fn send(
        &mut self,
        message: &(impl IntoBytes + Immutable + ?Sized),
        card: Option<&Card>,
    ) -> io::Result<()> {
        let passed = card.and_then(|card| card.descriptor.as_ref()).filter(|_| self.local);
        let passed = passed.map(|descriptor| descriptor.as_raw_fd());
        let rights = passed.map(|_| ControlMessage::ScmRights(passed.as_slice()));
        let (socket, bytes) = (self.socket.as_raw_fd(), [IoSlice::new(message.as_bytes())]);
        self.resend = None;
        match sendmsg::<()>(socket, &bytes, rights.as_slice(), MsgFlags::MSG_NOSIGNAL, None) {
            Ok(sent) if sent == bytes[0].len() => Ok(()),
            // A whole handshake is smaller than the smallest socket buffer.
            Ok(_) => Err(io::ErrorKind::WriteZero.into()),
            Err(Errno::ETOOMANYREFS) => {
                self.resend = Some(Instant::now() + CONGESTION_PAUSE);
                Err(io::ErrorKind::WouldBlock.into())
            }
            Err(cause) => Err(cause.into()),
        }
    }

    /// The next message, or `WouldBlock` until all of it has come.
    pub fn receive<T: FromBytes>(&mut self) -> io::Result<T> {
        loop {
            if let Ok(message) = T::read_from_bytes(&self.partial) {
                self.partial.clear();
                return Ok(message);
            }
            let mut bytes = vec![0; size_of::<T>() - self.partial.len()];
            match self.read(&mut bytes)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => self.partial.extend(&bytes[..count]),
            }
        }
    }

    fn read(&mut self, bytes: &mut [u8]) -> nix::Result<usize> {
        let (mut bytes, mut control) = ([IoSliceMut::new(bytes)], nix::cmsg_space!(i32));
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message =
            recvmsg::<()>(self.socket.as_raw_fd(), &mut bytes, Some(&mut control), flags)?;
        self.descriptor_dropped |= message.flags.contains(MsgFlags::MSG_CTRUNC);
        for control in message.cmsgs().into_iter().flatten() {
            let ControlMessageOwned::ScmRights(numbers) = control else { continue };
            for number in numbers {
                // SAFETY: the kernel has just made this descriptor for us.
                let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
                self.descriptor = Some(Arc::new(Descriptor::new(descriptor)));
            }
        }
        Ok(message.bytes)
    }

    /// What a backend needs of the peer that made `introduction`, unless that is malformed.
    pub fn contact(&self, introduction: &Introduction) -> Option<Contact> {
        let (known_as, bytes) = introduction.checked()?;
        let card = Card { bytes: bytes.to_vec(), descriptor: self.descriptor.clone() };
        let mut contact = Contact::new(card, known_as, Some(self.socket.clone()));
        contact.process = self.process;
        Some(contact)
    }
}
