//! Asks the kernel whether memory of this process can be used, where a touch might be fatal.
//!
//! No probe changes a byte.

use std::ffi::c_int;

use halyard_hal::{Span, cpu};
use nix::errno::Errno;

/// Whether every byte of `span` can be read, and written too if `write`.
pub(super) fn usable(span: Span, write: bool) -> bool {
    let Some(rest) = span.len().checked_sub(1) else { return true };
    let (start, page) = (span.address().addr(), cpu::page_size());
    let (first_page, last) = (start & !(page - 1), start + rest);
    if last - first_page >= page && populate(first_page, last - first_page, write) {
        return true;
    }
    // One page, a kernel before 5.14, or a bad page, at which this stops.
    (first_page..=last).step_by(page).all(|address| touch(address.max(start & !3), write))
}

fn populate(page: usize, last_offset: usize, write: bool) -> bool {
    let advice = if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: this advice only faults pages in.
    unsafe { libc::madvise(page as *mut _, last_offset.saturating_add(1), advice) == 0 }
}

/// Has the futex call load the word at `address`, or atomically add zero to it.
fn touch(address: usize, write: bool) -> bool {
    let idle = 0u32;
    let idle = (&raw const idle).addr();
    // Waiters on the word are woken if it equals this. They allow for that, but it should be rare.
    const UNLIKELY: c_int = 0x7a5;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, UNLIKELY);
    let (operation, first, second, value) = if write {
        (libc::FUTEX_WAKE_OP, idle, address, add_zero)
    } else {
        (libc::FUTEX_CMP_REQUEUE, address, idle, 0)
    };
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks both addresses, and leaves both words as they are.
    let result = unsafe { libc::syscall(libc::SYS_futex, first, operation, 0, 0, second, value) };
    Errno::result(result) != Err(Errno::EFAULT)
}
