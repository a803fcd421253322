//! File descriptors that a forked child does not keep.
//!
//! Peers learn of a death when its sockets hang up. A child that forked without `exec` would hold
//! them open and hide that, so a fork handler swaps each of ours for a dead one in the child.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};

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

    /// A new anonymous file of `length` zeros, which nobody can resize under another's mapping.
    pub fn memory(name: &CStr, length: usize) -> io::Result<Self> {
        // The kernel would answer with a signal that ends the process.
        if length as u64 > getrlimit(Resource::RLIMIT_FSIZE)?.0 {
            let why = "it counts as a file, so raise the limit on file size (ulimit -f)";
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
        }
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = Self::new(memfd_create(name, flags)?);
        nix::unistd::ftruncate(&file, length.try_into().map_err(io::Error::other)?)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        Ok(file)
    }

    /// Whether the other end of this socket has closed it, or died.
    pub fn hung_up(&self) -> bool {
        let mut poll = libc::pollfd { fd: self.as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
        // SAFETY: one valid entry.
        unsafe { libc::poll(&mut poll, 1, 0) > 0 }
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
            // The child may close and reuse these numbers, and then fork in its turn.
            let word = word.swap(0, Relaxed);
            for bit in (0..64).filter(|bit| word >> bit & 1 == 1) {
                libc::dup3(dead, (index * 64 + bit) as RawFd, libc::O_CLOEXEC);
            }
        }
        libc::close(dead);
    }
}
