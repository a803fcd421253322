//! File descriptors that a forked child does not keep.
//!
//! Peers learn of a death when its sockets hang up. A child that forked without `exec` would hold
//! them open and hide that, so a fork handler swaps each of ours for a dead one in the child.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// A bit for each descriptor below Linux's default ceiling. A fork handler may take no lock.
static OURS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

/// An owned descriptor that is useless in a forked child. Create it close-on-exec.
#[derive(Debug)]
pub struct Descriptor(OwnedFd);

impl Descriptor {
    /// Takes over `descriptor`.
    pub fn new(descriptor: impl Into<OwnedFd>) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only async-signal-safe calls.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(disown_all)) });
        let this = Self(descriptor.into());
        if let Some((word, bit)) = this.mark() {
            WORDS_USED.fetch_max(this.as_raw_fd() as usize / 64 + 1, Relaxed);
            word.fetch_or(bit, Relaxed);
        }
        this
    }

    fn mark(&self) -> Option<(&'static AtomicU64, u64)> {
        let number = self.as_raw_fd() as usize;
        Some((OURS.get(number / 64)?, 1 << (number % 64)))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some((word, bit)) = self.mark() {
            word.fetch_and(!bit, Relaxed);
        }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Replaces rather than closes, so that the child's own drops cannot hit a reused number.
extern "C" fn disown_all() {
    // SAFETY: plain system calls on descriptors that this module owns.
    unsafe {
        let dead = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for (index, word) in OURS[..WORDS_USED.load(Relaxed)].iter().enumerate() {
            let word = word.load(Relaxed);
            for bit in (0..64).filter(|bit| word >> bit & 1 == 1) {
                libc::dup3(dead, (index * 64 + bit) as RawFd, libc::O_CLOEXEC);
            }
        }
        libc::close(dead);
    }
}
