//! Chooses between cached and streaming stores for long puts to mapped memory.
//!
//! A cached store first fetches its line, which pays only if the line is still in a cache from the
//! last time. Puts that each begin past the end of the one before write distinct lines, so once
//! such a sweep has outgrown the cache, the rest of it streams.

use std::cell::Cell;

use halyard_hal::cpu;

/// The shortest put that is worth the bookkeeping, and the fence that ends streaming stores.
pub const SHORTEST: usize = 64 << 10;
/// How much of a sweep may expect to stay in the last cache, beside its source.
const CACHED: usize = 8 << 20;

/// A thread's latest run of long puts to rising addresses.
#[derive(Clone, Copy, Default)]
struct Sweep {
    end: usize,
    bytes: usize,
}

impl Sweep {
    fn then(self, start: usize, length: usize) -> Self {
        let before = if start >= self.end { self.bytes } else { 0 };
        Self { end: start + length, bytes: before + length }
    }
}

/// Notes a put of at least [`SHORTEST`] bytes. If it should stream, it copies them and says so.
#[cold]
#[inline(never)]
pub unsafe fn stream(from: *const u8, to: *mut u8, length: usize) -> bool {
    thread_local!(static LATEST: Cell<Sweep> = Cell::default());
    let sweep = LATEST.get().then(to.addr(), length);
    LATEST.set(sweep);
    if sweep.bytes <= CACHED || from.addr().abs_diff(to.addr()) < length {
        return false;
    }
    // SAFETY: the caller's ranges hold `length` bytes.
    unsafe { cpu::copy_streaming(from, to, length) };
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_grows_until_a_put_goes_back() {
        let sweep = Sweep::default().then(100, 10).then(110, 10).then(500, 10);
        assert_eq!(sweep.bytes, 30);
        assert_eq!(sweep.then(500, 10).bytes, 10);
    }
}
