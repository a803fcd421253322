//! The one descriptor on which an engine sleeps: it turns readable when any source of work does.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use halyard_hal::{Error, Result};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// The first timed sleep. Each that finds nothing doubles the next, this many times at most.
const FIRST_NAP: Duration = Duration::from_micros(50);
const DOUBLINGS: u32 = 7;

pub struct Sleeper {
    sources: Epoll,
    nudge: EventFd,
    alarm: TimerFd,
    /// Timed sleeps since anything happened.
    naps: AtomicU32,
}

impl Sleeper {
    pub fn new<'a>(mut sources: impl Iterator<Item = BorrowedFd<'a>>) -> Result<Self> {
        let mut make = || {
            let this = Self {
                sources: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
                nudge: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
                alarm: TimerFd::new(
                    ClockId::CLOCK_MONOTONIC,
                    TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
                )?,
                naps: AtomicU32::new(0),
            };
            let watch = |source: BorrowedFd<'_>| {
                this.sources.add(source, EpollEvent::new(EpollFlags::EPOLLIN, 0))
            };
            sources.try_for_each(&watch)?;
            watch(this.nudge.as_fd())?;
            watch(this.alarm.as_fd())?;
            nix::Result::Ok(this)
        };
        make().map_err(|cause| Error::system("make the descriptors that a wait sleeps on", cause))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.sources.0.as_fd()
    }

    /// Forgets past alarms.
    pub fn clear(&self) {
        if self.naps.load(Relaxed) > 0 {
            _ = self.alarm.unset();
        }
    }

    /// Notes, after [`Sleeper::clear`], that something happened, so that naps start short again.
    pub fn stirred(&self) {
        self.naps.store(0, Relaxed);
    }

    /// Makes the coming sleep a short one.
    pub fn set_alarm(&self) {
        let naps = self.naps.load(Relaxed).min(DOUBLINGS);
        self.naps.store(naps + 1, Relaxed);
        let nap = TimeSpec::from_duration(FIRST_NAP * (1 << naps));
        _ = self.alarm.set(Expiration::OneShot(nap), TimerSetTimeFlags::empty());
    }

    /// Ends the sleep that is under way, or about to begin.
    pub fn nudge(&self) {
        _ = self.nudge.write(1);
    }

    /// Only the thread that was nudged may call it. Anyone else could do so before that one wakes.
    pub fn take_nudge(&self) {
        _ = self.nudge.read();
    }

    /// Sleeps until there may be work. It may return early.
    pub fn sleep(&self, until: Option<Instant>) {
        let left = until
            .map(|until| TimeSpec::from_duration(until.saturating_duration_since(Instant::now())));
        _ = ppoll(&mut [PollFd::new(self.descriptor(), PollFlags::POLLIN)], left, None);
    }
}
