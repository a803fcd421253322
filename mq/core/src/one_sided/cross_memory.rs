//! Puts and gets by cross-memory attach.
//!
//! The kernel names the target by its process number, which a stranger may have by now. So each
//! copy starts with one byte of the target's canary, a page at a random address. The kernel holds
//! one address space for the whole call and stops at the first fault, so in any other process the
//! copy ends before it has begun.

use std::io;

use halyard_hal::{Span, cpu};
use nix::errno::Errno;

use super::segment::{Pages, READ_WRITE};

/// The kernel cuts a call short near 2 GiB.
const LONGEST_CALL: usize = 1 << 30;

/// Maps this process's canary.
pub(super) fn canary(random: u64) -> io::Result<Pages> {
    // The second quarter of the address space below the stack is far from everything else.
    let quarter = (&raw const random).addr().next_power_of_two() / 4;
    let page = cpu::page_size();
    let hint = (quarter + random as usize % quarter) & !(page - 1);
    let canary = Pages::map(hint, page, READ_WRITE, None)?;
    // SAFETY: nothing in a child uses the page.
    Errno::result(unsafe { libc::madvise(canary.start().cast(), page, libc::MADV_DONTFORK) })?;
    Ok(canary)
}

/// A local peer's process.
#[derive(Clone, Copy, Debug)]
pub(super) struct Process {
    pub id: u32,
    pub canary: u64,
}

impl Process {
    /// Copies between `local` and `address`, and says whether all of it was within reach.
    /// An error means that the process is not.
    ///
    /// # Safety
    /// `local` is readable if `write`, and writable if not.
    pub unsafe fn copy(&self, local: Span, address: u64, write: bool) -> Result<bool, Errno> {
        let call = if write { libc::process_vm_writev } else { libc::process_vm_readv };
        let piece = |base: *mut u8, iov_len| libc::iovec { iov_base: base.cast(), iov_len };
        let mut scratch = 0u8;
        for done in (0..local.len()).step_by(LONGEST_CALL) {
            let part = local.part(done, LONGEST_CALL);
            let there = address.wrapping_add(done as u64) as *mut u8;
            let ours = [piece(&raw mut scratch, 1), piece(part.address(), part.len())];
            let theirs = [piece(self.canary as *mut u8, 1), piece(there, part.len())];
            // SAFETY: the caller vouches for our side, and the kernel checks theirs.
            let copied = unsafe { call(self.id as _, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) };
            if Errno::result(copied)? as usize != 1 + part.len() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_without_the_canary_is_left_alone() {
        let canary = canary(0x1234_5678_9abc).unwrap();
        let process = Process { id: std::process::id(), canary: canary.start() as u64 };
        let mut target = 0u8;
        let address = &raw mut target as u64;
        // SAFETY: the source is readable, and the target is not borrowed.
        let put = |value| unsafe { process.copy(Span::of(&[value]), address, true) };
        assert_eq!(put(1), Ok(true));
        drop(canary);
        assert_eq!(put(2), Err(Errno::EFAULT));
        // SAFETY: a live local variable.
        assert_eq!(unsafe { (address as *const u8).read_volatile() }, 1);
    }
}
