//! Keeps the program's signals away from Halyard's threads.

use std::io;

use nix::sys::signal::{SigSet, SigmaskHow};

/// Calls `spawn` with every signal blocked, so that a thread which it starts never takes one.
pub fn without_signals<T>(spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let former = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = spawn();
    former.thread_set_mask()?;
    spawned
}
