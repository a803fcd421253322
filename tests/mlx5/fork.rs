//! Runs part of a test in a forked child.

use std::io::{Write, stderr};
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook};

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

/// Asserts that `part` returns in the child. The parent drops it once the child has ended.
#[track_caller]
pub fn in_child(part: impl FnOnce()) {
    // SAFETY: the other threads of a test are idle by now.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        // What the harness captures would end with the child.
        set_hook(Box::new(|panic| _ = writeln!(stderr(), "the child {panic}")));
        let has_failed = catch_unwind(AssertUnwindSafe(part)).is_err();
        // SAFETY: it ends the process.
        unsafe { libc::_exit(has_failed.into()) }
    };
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
}

/// Asserts that a child which drops `inherited` keeps the memory that it has mapped since the fork.
#[track_caller]
pub fn assert_child_keeps_its_memory<T>(inherited: T) {
    in_child(|| {
        // The kernel fills the gaps among the mappings first.
        let map = |_| {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: it replaces nothing.
            unsafe { libc::mmap(std::ptr::null_mut(), 64 << 10, libc::PROT_READ, flags, -1, 0) }
        };
        let pieces = Vec::from_iter((0..4096).map(map));
        drop(inherited);
        // SAFETY: the call changes nothing, and fails where nothing is mapped.
        let is_gone = |&it: &_| unsafe { libc::madvise(it, 64 << 10, libc::MADV_NORMAL) } != 0;
        assert_eq!(pieces.into_iter().filter(is_gone).count(), 0);
    });
}
