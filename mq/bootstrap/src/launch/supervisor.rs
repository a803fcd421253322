//! The launcher's loop: it serves PMI, passes on signals, and ends the job when a rank fails.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use halyard_hal::{Error, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal::{
    SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,
};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::Options;
use super::processes::{self, Family, Seat};
use crate::pmi::{Event, Server};

/// How long ranks have between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(3);

/// Signals that arrive through a descriptor for as long as this lives.
struct Signals {
    queue: SignalFd,
    former_mask: SigSet,
}

impl Signals {
    fn divert() -> nix::Result<Self> {
        let set = SigSet::from_iter([
            SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,
        ]);
        let queue = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { queue, former_mask: set.thread_swap_mask(SigmaskHow::SIG_BLOCK)? })
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        _ = self.former_mask.thread_set_mask();
    }
}

/// A job that is being ended.
struct Ending {
    status: u8,
    deadline: Instant,
    /// A rank often aborts because it saw another die, so a death still counts after an abort.
    by_abort: bool,
}

/// A running job.
pub(super) struct Supervisor {
    /// Dropped first, so that no signal interrupts the clearing up.
    _family: Family,
    signals: Signals,
    server: Server,
    /// Each rank's process, until it exits.
    running: Vec<Option<Pid>>,
    aborted: Vec<bool>,
    ending: Option<Ending>,
    interrupted: bool,
}

impl Supervisor {
    /// Starts all the ranks, or none.
    pub(super) fn start(size: usize, command: &[&OsStr], options: &Options) -> Result<Self> {
        let refused = |cause| Error::system("prepare to start ranks", cause);
        let processors =
            if options.pin { processes::processors().map_err(refused)? } else { Vec::new() };
        let mut this = Self {
            _family: Family::adopt_orphans().map_err(refused)?,
            signals: Signals::divert().map_err(refused)?,
            server: Server::new(size),
            running: Vec::new(),
            aborted: vec![false; size],
            ending: None,
            interrupted: false,
        };
        let mut processors = processors.into_iter().cycle();
        for rank in 0..size {
            let started = this.server.connect(rank).and_then(|socket| {
                let seat = Seat { rank, size, socket, processor: processors.next() };
                processes::spawn(command, seat, this.signals.former_mask)
            });
            let action = format!("start {} as rank {rank}", command[0].display());
            this.running.push(Some(started.map_err(|cause| Error::system(action, cause))?));
        }
        Ok(this)
    }

    /// Waits for the end of the job, and returns its status.
    pub(super) fn finish(mut self) -> Result<u8> {
        while self.running.iter().any(Option::is_some)
            && self.ending.as_ref().is_none_or(|ending| Instant::now() < ending.deadline)
        {
            for rank in self.wait().map_err(|cause| Error::system("wait for the ranks", cause))? {
                self.serve(rank);
            }
            while let Ok(Some(signal)) = self.signals.queue.read_signal() {
                match Signal::try_from(signal.ssi_signo as i32) {
                    Ok(SIGCHLD) | Err(_) => self.reap(),
                    // Nobody reads our reports. The job must still be seen to its end.
                    Ok(SIGPIPE) => {}
                    Ok(kind) => self.pass_on(kind, signal.ssi_code == libc::SI_KERNEL),
                }
            }
            let missed =
                |&rank: &usize| self.running[rank].is_none() && self.server.is_awaited(rank);
            if let Some(rank) = (0..self.running.len()).find(missed)
                && self.ending.is_none()
            {
                self.fail(rank, "exited while other ranks wait for it", 1);
            }
        }
        Ok(self.ending.as_ref().map_or(0, |ending| ending.status))
    }

    /// Sleeps until something happens, and returns the ranks that have spoken.
    fn wait(&self) -> nix::Result<Vec<usize>> {
        let (ranks, sockets): (Vec<_>, Vec<_>) = self.server.sockets().unzip();
        let watched = sockets.into_iter().chain([self.signals.queue.as_fd()]);
        let mut watched: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let left = self.ending.as_ref().map(|ending| ending.deadline - Instant::now());
        let timeout = left.and_then(|left| left.try_into().ok()).unwrap_or(PollTimeout::NONE);
        match poll(&mut watched, timeout) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error),
        }
        let spoke = ranks.into_iter().zip(watched).filter(|(_, fd)| fd.any() == Some(true));
        Ok(spoke.map(|(rank, _)| rank).collect())
    }

    fn serve(&mut self, rank: usize) {
        match self.server.serve(rank) {
            Some(Event::Abort(code)) => {
                self.aborted[rank] = true;
                if self.ending.is_none() {
                    if code != 0 {
                        report(format_args!("rank {rank} aborted the job with status {code}"));
                    }
                    // A status that is a multiple of 256 must not read as success.
                    self.end((code as u8).max(u8::from(code != 0)), true);
                }
            }
            Some(Event::Nonsense(what)) => {
                self.fail(rank, format_args!("sent {what}, which is not PMI version 1"), 1);
            }
            None => {}
        }
    }

    fn reap(&mut self) {
        let mut status = 0;
        // SAFETY: `status` is writable. Unlike nix's wrapper, this copes with real-time signals.
        while let process @ 1.. = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            let process = Some(Pid::from_raw(process));
            if let Some(rank) = self.running.iter().position(|&running| running == process) {
                self.running[rank] = None;
                // Its last words may say that the exit was an abort.
                self.serve(rank);
                self.judge_exit(rank, status);
            }
        }
    }

    fn judge_exit(&mut self, rank: usize, status: libc::c_int) {
        if self.aborted[rank] {
            return;
        }
        if libc::WIFSIGNALED(status) {
            let number = libc::WTERMSIG(status);
            if self.ending.is_none() || number != SIGTERM as i32 {
                let name = Signal::try_from(number).map_or("a signal", Signal::as_str);
                self.fail(rank, format_args!("was killed by {name}"), 128 + number as u8);
            }
        } else if let code @ 1.. = libc::WEXITSTATUS(status) {
            // Shells and run-times that catch our SIGTERM say so with this status.
            if self.ending.is_none() || code != 128 + SIGTERM as i32 {
                self.fail(rank, format_args!("exited with status {code}"), code as u8);
            }
        } else if self.server.is_member(rank) && self.running.iter().any(Option::is_some) {
            self.fail(rank, "exited early, without leaving the job", 1);
        }
    }

    fn fail(&mut self, rank: usize, what: impl Display, status: u8) {
        if self.ending.as_ref().is_none_or(|ending| ending.by_abort && ending.status != 0) {
            report(format_args!("rank {rank} {what}; ending the job"));
            self.end(status, false);
        }
    }

    fn end(&mut self, status: u8, by_abort: bool) {
        self.ending = Some(Ending { status, deadline: Instant::now() + GRACE, by_abort });
        self.signal_all(SIGTERM);
    }

    /// Lets the ranks decide what a signal means, until a second request to stop.
    fn pass_on(&mut self, signal: Signal, from_kernel: bool) {
        // A terminal has already sent its keys' signals to the whole process group.
        if !(from_kernel && matches!(signal, SIGINT | SIGQUIT)) {
            self.signal_all(signal);
        }
        let asks_to_stop = matches!(signal, SIGINT | SIGTERM);
        if asks_to_stop && std::mem::replace(&mut self.interrupted, true) && self.ending.is_none() {
            report(format_args!("{signal} again; ending the job"));
            self.end(128 + signal as u8, false);
        }
    }

    fn signal_all(&self, signal: Signal) {
        self.running.iter().flatten().for_each(|&process| _ = kill(process, signal));
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.signal_all(Signal::SIGKILL);
    }
}

fn report(what: impl Display) {
    _ = io::stderr().write_all(format!("halyard run: {what}\n").as_bytes());
}
