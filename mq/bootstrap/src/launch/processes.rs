//! The system's side of launching: starting a rank, placing it, and ending what it leaves behind.

use std::ffi::OsStr;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{fs, io};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{self, SigHandler, SigSet, Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpid, getppid};

const THIS_PROCESS: Pid = Pid::from_raw(0);

/// The launcher's duty to its descendants. Dropping it kills those that are left.
pub(super) struct Family {
    /// Children from before the job, which are not ours to end.
    strangers: Vec<Pid>,
}

impl Family {
    /// Makes this process the parent of any descendant whose own parent dies.
    pub(super) fn adopt_orphans() -> nix::Result<Self> {
        prctl::set_child_subreaper(true)?;
        // SAFETY: the default action runs no code. Were it "ignore", exit statuses would be lost.
        unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        // The launcher holds a socket for each rank, and each rank several for each peer.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        Ok(Self { strangers: children() })
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        // Each round makes orphans of the next generation.
        loop {
            let mut left = children();
            left.retain(|child| {
                !self.strangers.contains(child) && kill(*child, Signal::SIGKILL).is_ok()
            });
            if left.into_iter().filter(|&child| waitpid(child, None).is_ok()).count() == 0 {
                break;
            }
        }
        _ = prctl::set_child_subreaper(false);
    }
}

fn children() -> Vec<Pid> {
    let me = getpid().to_string();
    // The numbers in another PID namespace's /proc would name the wrong processes.
    if !fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == me.as_str()) {
        return Vec::new();
    }
    let child = |entry: fs::DirEntry| {
        let process = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read(entry.path().join("stat")).ok()?;
        let status = String::from_utf8_lossy(&status);
        // The parent is the second word after the name, which may itself hold any bytes.
        let parent = status.rsplit_once(')')?.1.split_whitespace().nth(1)?;
        (parent == me).then_some(Pid::from_raw(process))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}

/// The processors that this process may use: one of each core, and then their siblings.
pub(super) fn processors() -> nix::Result<Vec<usize>> {
    let allowed = sched_getaffinity(THIS_PROCESS)?;
    let mut cores = Vec::new();
    let mut order = Vec::new();
    for processor in (0..CpuSet::count()).filter(|&index| allowed.is_set(index) == Ok(true)) {
        let path = format!("/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list");
        let core = fs::read_to_string(&path).unwrap_or(path);
        order.push((cores.iter().filter(|&earlier| *earlier == core).count(), processor));
        cores.push(core);
    }
    order.sort_unstable();
    Ok(order.into_iter().map(|(_, processor)| processor).collect())
}

/// What sets one rank apart from the others.
pub(super) struct Seat {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) socket: UnixStream,
    pub(super) processor: Option<usize>,
}

/// Starts `command` in `seat`, with `mask` as its blocked signals.
pub(super) fn spawn(command: &[&OsStr], seat: Seat, mask: SigSet) -> io::Result<Pid> {
    let mut child = Command::new(command[0]);
    child.args(&command[1..]).env("PMI_FD", seat.socket.as_raw_fd().to_string());
    for prefix in ["PMI", "HALYARD"] {
        child.env(format!("{prefix}_RANK"), seat.rank.to_string());
        child.env(format!("{prefix}_SIZE"), seat.size.to_string());
    }
    // An outer launcher's variables describe another job.
    child.env_remove("PMIX_RANK").env_remove("PMIX_NAMESPACE");
    if seat.rank > 0 {
        child.stdin(Stdio::null());
    }
    let launcher = getpid();
    let settle = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != launcher {
            return Err(nix::Error::ESRCH.into());
        }
        // Yama otherwise keeps siblings from cross-memory attach. Without Yama the call fails.
        // SAFETY: it takes a number.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, launcher.as_raw() as libc::c_ulong) };
        fcntl(&seat.socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
        if let Some(processor) = seat.processor {
            let mut only = CpuSet::new();
            only.set(processor)?;
            sched_setaffinity(THIS_PROCESS, &only)?;
        }
        Ok(mask.thread_set_mask()?)
    };
    // SAFETY: `settle` only makes system calls; it neither allocates nor locks.
    let child = unsafe { child.pre_exec(settle) }.spawn()?;
    Ok(Pid::from_raw(child.id() as i32))
}
