//! Memory and descriptors, for tests that they do not grow.

use std::fmt;

/// What this process holds.
#[derive(Clone, Copy)]
pub struct Footprint {
    /// Bytes that the allocator has handed out.
    pub heap: usize,
    /// Bytes of memory in use.
    pub resident: usize,
    /// Open files.
    pub descriptors: usize,
}

impl Footprint {
    /// Takes stock.
    pub fn now() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let resident = status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap();
        // SAFETY: the call takes nothing, and gives plain numbers.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            heap: heap.uordblks + heap.hblkhd,
            resident: resident.parse::<usize>().unwrap() << 10,
            descriptors: std::fs::read_dir("/proc/self/fd").unwrap().count(),
        }
    }

    /// The growth since `self`, for each of `peers`. It rounds to the nearest, since a service
    /// thread may have been in the middle of a handshake at either moment.
    pub fn growth(self, peers: usize) -> Self {
        let each = |now: usize, then| (now.saturating_sub(then) + peers / 2) / peers;
        let now = Self::now();
        Self {
            heap: each(now.heap, self.heap),
            resident: each(now.resident, self.resident),
            descriptors: each(now.descriptors, self.descriptors),
        }
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { heap, resident, descriptors } = self;
        write!(f, "{heap} bytes of heap, {resident} resident, {descriptors} descriptors")
    }
}
