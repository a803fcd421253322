//! Finds TCP connections whose far machine has stopped answering.
//!
//! The kernel of a peer that is merely busy still answers probes. `TCP_USER_TIMEOUT` would not do:
//! it also ends a connection whose receiver has only left its buffer full for a while.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use halyard_hal::{Descriptor, Peer};
use nix::sys::socket::{Shutdown, shutdown};

/// Below this, one lost packet would lose a peer, and the checks would keep a core busy.
const SHORTEST_LIMIT: Duration = Duration::from_secs(1);
/// Caps the pause between probes of a full buffer. Linux before 6.15 refuses it.
const TCP_RTO_MAX_MS: i32 = 44;

/// The start of the kernel's `tcp_info`.
#[repr(C)]
struct Info {
    _states: [u8; 2],
    retransmits: u8,
    probes: u8,
    _others: [u32; 34],
    segments_in: u32,
}

impl Info {
    fn of(socket: &Descriptor) -> Self {
        let mut info =
            Self { _states: [0; 2], retransmits: 0, probes: 0, _others: [0; 34], segments_in: 0 };
        let (socket, mut length) = (socket.as_raw_fd(), size_of::<Self>() as libc::socklen_t);
        let place = (&raw mut info).cast();
        // SAFETY: the kernel writes at most `length` bytes, and any are valid there.
        unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut length) };
        info
    }
}

/// What is lost when a connection falls silent.
#[derive(Clone, Copy)]
pub(super) enum Stake {
    /// The peer itself.
    Link(Peer),
    /// A side channel to the peer, whose user is to learn why.
    Channel(Peer),
    /// A side channel that we serve.
    Served,
}

struct Watched {
    socket: Weak<Descriptor>,
    stake: Stake,
    segments_in: u32,
    heard: Instant,
}

pub(super) struct Silence {
    limit: Duration,
    watched: Vec<Watched>,
}

impl Silence {
    pub fn new(limit: Duration) -> Self {
        Self { limit: limit.max(SHORTEST_LIMIT), watched: Vec::new() }
    }

    /// When to call [`Silence::check`] next.
    pub fn next_check(&self) -> Option<Instant> {
        self.watched.first().map(|_| Instant::now() + self.limit / 8)
    }

    /// Watches `socket` for as long as somebody else keeps it open.
    pub fn watch(&mut self, socket: &Arc<Descriptor>, stake: Stake) {
        let pause = (self.limit.as_secs() / 3).clamp(1, 120) as i32;
        for (level, option, value) in [
            (libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, pause),
            (libc::IPPROTO_TCP, libc::TCP_KEEPINTVL, pause),
            (libc::IPPROTO_TCP, libc::TCP_KEEPCNT, 127),
            (libc::IPPROTO_TCP, TCP_RTO_MAX_MS, pause * 1000),
            (libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1),
        ] {
            let (value, length) = ((&raw const value).cast(), size_of::<i32>() as libc::socklen_t);
            // SAFETY: each of these options is one integer.
            unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, length) };
        }
        let (segments_in, heard) = (Info::of(socket).segments_in, Instant::now());
        self.watched.push(Watched { socket: Arc::downgrade(socket), stake, segments_in, heard });
    }

    /// Shuts down each connection that has been silent too long, after `lose` has heard of it.
    pub fn check(&mut self, mut lose: impl FnMut(Stake)) {
        self.watched.retain_mut(|watched| {
            let Some(socket) = watched.socket.upgrade() else { return false };
            let info = Info::of(&socket);
            if std::mem::replace(&mut watched.segments_in, info.segments_in) != info.segments_in {
                watched.heard = Instant::now();
            }
            // One probe may just be on its way.
            let unanswered = info.retransmits > 0 || info.probes > 1;
            if !unanswered || watched.heard.elapsed() < self.limit {
                return true;
            }
            lose(watched.stake);
            _ = shutdown(socket.as_raw_fd(), Shutdown::Both);
            false
        });
    }
}

/// What is said of a peer that has been silent for `limit`.
pub(super) fn explain(limit: Duration) -> String {
    let cause = "its machine or the link is down; HALYARD_LINK_TIMEOUT sets the limit";
    format!("has been silent for {limit:?}: {cause}")
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn limit_of_zero_still_lets_the_service_thread_sleep() {
        let socket = Arc::new(Descriptor::new(UnixStream::pair().unwrap().0));
        let mut silence = Silence::new(Duration::ZERO);
        silence.watch(&socket, Stake::Served);
        let before = Instant::now();
        let next = silence.next_check().unwrap();
        assert!(next - before >= Duration::from_millis(100));
    }
}
