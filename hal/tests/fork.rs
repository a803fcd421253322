//! Descriptors across `fork`. It runs alone, since a child would hold other tests' sockets open.

use std::os::fd::AsRawFd;

use halyard_hal::Descriptor;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork, pipe};

/// Whether `check`, which makes only system calls, holds in a forked child.
fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child makes only system calls.
    match unsafe { fork() }.unwrap() {
        // SAFETY: `_exit` has no preconditions.
        ForkResult::Child => unsafe { libc::_exit(i32::from(!check())) },
        ForkResult::Parent { child } => waitpid(child, None) == Ok(WaitStatus::Exited(child, 0)),
    }
}

#[test]
fn number_that_a_child_reuses_stays_open_in_its_own_children() {
    let (reader, writer) = pipe().unwrap();
    let ours = Descriptor::new(writer.try_clone().unwrap());
    let writes = || nix::unistd::write(&ours, b"x").is_ok();
    assert!(holds_in_child(|| !writes()));
    assert!(holds_in_child(|| {
        // SAFETY: the child has no other use for this number.
        unsafe { libc::dup2(writer.as_raw_fd(), ours.as_raw_fd()) };
        holds_in_child(writes)
    }));
    drop(reader);
}
