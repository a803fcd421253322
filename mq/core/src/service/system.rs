//! The few kernel objects that the service thread needs, as descriptors that a fork disowns.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Instant;

use halyard_hal::{Descriptor, Error, Result};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{SockFlag, accept4};

/// Bytes that nobody can guess.
pub(super) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // SAFETY: the array is writable. A request this small is never cut short.
    Errno::result(unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), N, 0) })?;
    Ok(bytes)
}

/// The next connection that waits at `listener`.
pub(super) fn accept(listener: &Descriptor) -> nix::Result<Descriptor> {
    let number = accept4(listener.as_raw_fd(), SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(Descriptor::new(unsafe { OwnedFd::from_raw_fd(number) }))
}

/// A descriptor that is readable from when it is rung until it is cleared.
pub(super) struct Bell(Descriptor);

impl Bell {
    pub fn new() -> Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self(Descriptor::new(bell.map_err(|cause| Error::system("create an eventfd", cause))?)))
    }

    pub fn ring(&self) {
        _ = nix::unistd::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        _ = nix::unistd::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An epoll set. A descriptor leaves it by being closed.
pub(super) struct Poller(Descriptor);

impl Poller {
    pub fn new() -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC);
        Ok(Self(Descriptor::new(epoll.map_err(|cause| Error::system("create an epoll", cause))?.0)))
    }

    /// Reports `events` of `descriptor` under `token`, in place of whatever was asked before.
    pub fn watch(&self, descriptor: impl AsFd, events: EpollFlags, token: u64) -> io::Result<()> {
        let mut event = libc::epoll_event { events: events.bits() as u32, u64: token };
        let (set, descriptor) = (self.0.as_raw_fd(), descriptor.as_fd().as_raw_fd());
        // SAFETY: both descriptors are open, and the event outlives the call.
        let mut control =
            |how| Errno::result(unsafe { libc::epoll_ctl(set, how, descriptor, &mut event) });
        match control(libc::EPOLL_CTL_MOD) {
            Err(Errno::ENOENT) => control(libc::EPOLL_CTL_ADD),
            other => other,
        }?;
        Ok(())
    }

    /// Sleeps until something is ready or `until` has passed, and gives the tokens of what is.
    pub fn wait(&self, until: Option<Instant>) -> impl Iterator<Item = u64> + use<> {
        let milliseconds = until.map_or(-1, |until| {
            let left = until.saturating_duration_since(Instant::now());
            left.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX)
        });
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        let (set, room) = (self.0.as_raw_fd(), events.len() as i32);
        // SAFETY: the array has room for as many events as are asked for.
        let count = unsafe { libc::epoll_wait(set, events.as_mut_ptr(), room, milliseconds) };
        events.into_iter().take(count.max(0) as usize).map(|event| event.u64)
    }
}
