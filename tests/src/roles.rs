//! Tests that need a process of their own, or several: the test program runs the same test again.

use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{env, panic, thread};

use crate::DEADLINE;

const ROLE: &str = "TEST_ROLE";

/// What [`again`] told this process, if it was started that way.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// A command that runs the current test in a new process, where [`role`] gives `role`.
pub fn again(role: impl ToString) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    command.env(ROLE, role.to_string());
    command
}

/// Runs `test`, and panics if it has not ended by [`DEADLINE`].
pub fn in_time(test: impl FnOnce() + Send + 'static) {
    let (running, ended) = mpsc::channel::<()>();
    let named = thread::Builder::new().name(thread::current().name().unwrap().into());
    let thread = named.spawn(move || (test(), drop(running))).unwrap();
    assert_ne!(ended.recv_timeout(DEADLINE), Err(RecvTimeoutError::Timeout), "the test hangs");
    thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
}

/// Makes these system calls fail with `EPERM` on this thread from now on, as a container may.
pub fn refuse(calls: &[libc::c_long]) {
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for (later, &call) in calls.iter().enumerate().rev() {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, later as u8 + 1, call as u32));
    }
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the program outlives the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(result, 0);
}
