//! Memory that a NIC or a GPU may pin.
//!
//! A forked child does not have it: copy-on-write could leave the device with the child's pages.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::process;

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::{Error, Result};

/// A mapping that only the process which made it has.
pub struct Pages {
    map: ManuallyDrop<MmapRaw>,
    process: u32,
}

impl Pages {
    /// At least `length` zeros, on a page boundary.
    pub fn new(length: usize) -> Result<Self> {
        let refused = |cause| Error::system(format_args!("map {length} bytes"), cause);
        Ok(Self::of(MmapOptions::new().len(length).map_anon().map_err(refused)?.into()))
    }

    /// Takes over `map`.
    pub fn of(map: MmapRaw) -> Self {
        // A sandbox may refuse, which matters only to a program that forks.
        _ = map.advise(Advice::DontFork);
        Self { map: ManuallyDrop::new(map), process: process::id() }
    }
}

impl Deref for Pages {
    type Target = MmapRaw;

    #[inline]
    fn deref(&self) -> &MmapRaw {
        &self.map
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // A forked child may have memory of its own at these addresses.
        if self.process == process::id() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.map) }
        }
    }
}
