//! The bounce buffers through which long messages leave a GPU.
//!
//! They lie in a file that local peers map, so a message between two GPUs of one machine is copied
//! down and up and never by a CPU. No page is touched or pinned before a copy needs it.

use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};

use halyard_config::warn_once;
use halyard_hal::{Descriptor, Error, ErrorKind, Pages, Result, Span};
use memmap2::MmapOptions;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};

use crate::{Context, Pinned, shelf};

/// A pool's memory, as its owner or a peer has mapped it.
pub struct Buffers {
    map: Arc<Pages>,
    /// `None` if the driver refused, and then it copies through buffers of its own.
    pinned: OnceLock<Option<(Context, Pinned)>>,
}

impl Buffers {
    /// Maps a peer's pool.
    pub fn map(file: &Descriptor) -> Result<Self> {
        // Unsealed, it could shrink under our mapping.
        let seals = fcntl(file, FcntlArg::F_GET_SEALS)
            .map_or(SealFlag::empty(), SealFlag::from_bits_retain);
        if !seals.contains(SealFlag::F_SEAL_SHRINK) {
            return Err(Error::new(
                ErrorKind::Protocol,
                "its bounce buffers are not a sealed file",
            ));
        }
        let map = MmapOptions::new().map_raw(file.as_raw_fd());
        let map = map.map_err(|cause| Error::system("map bounce buffers", cause))?;
        Ok(Self { map: Arc::new(Pages::of(map)), pinned: OnceLock::new() })
    }

    /// The `length` bytes at `offset`, if they are in it.
    pub fn part(&self, offset: usize, length: usize) -> Option<Span> {
        let part = Span::new(self.map.as_ptr(), self.map.len()).part(offset, length);
        (part.len() == length).then_some(part)
    }

    /// Pins it if nobody has tried yet, and says whether it is pinned.
    pub(crate) fn pin(&self, context: Context) -> bool {
        let pin = || {
            let (map, owner) = (&self.map, self.map.clone());
            // SAFETY: the owner keeps the mapping.
            let pinned = unsafe { Pinned::new(context, map.as_mut_ptr(), map.len(), 0, owner) };
            let explain =
                |why| warn_once!("cannot pin bounce buffers, so GPU copies are slower: {why}");
            pinned.map(|pinned| (context, pinned)).map_err(explain).ok()
        };
        self.pinned.get_or_init(pin).is_some()
    }

    pub(crate) fn pinned_in(&self) -> Option<Context> {
        Some(self.pinned.get()?.as_ref()?.0)
    }
}

/// This endpoint's bounce buffers. Each is known by its offset.
pub struct Pool {
    buffers: Buffers,
    free: Vec<usize>,
    count: usize,
    token: u64,
    _file: Arc<Descriptor>,
}

impl Pool {
    /// As many buffers of `each` bytes as fit in `bytes`, and at least one.
    pub fn new(bytes: usize, each: usize) -> Result<Self> {
        let count = (bytes / each).max(1);
        let file = Descriptor::memory(c"halyard-bounce", count * each);
        let file = Arc::new(file.map_err(|cause| Error::system("make bounce buffers", cause))?);
        let free = (0..count).rev().map(|index| index * each).collect();
        let (buffers, token) = (Buffers::map(&file)?, shelf::put_file(&file));
        Ok(Self { buffers, free, count, token, _file: file })
    }

    /// Its memory.
    pub fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    /// What a peer asks [`descriptor_of`](crate::descriptor_of) for, to map it.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// A free buffer.
    pub fn take(&mut self) -> Option<usize> {
        self.free.pop()
    }

    /// Frees a buffer that was taken.
    pub fn give(&mut self, offset: usize) {
        self.free.push(offset);
    }

    /// Whether more than half of the buffers are free.
    pub fn has_plenty(&self) -> bool {
        self.free.len() > self.count.div_ceil(2)
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};

    use super::*;

    #[test]
    fn pool_past_the_limit_on_file_size_is_an_error_and_no_signal() {
        // Far above anything else that this process writes.
        const LIMIT: usize = 1 << 40;
        let (soft, hard) = getrlimit(Resource::RLIMIT_FSIZE).unwrap();
        setrlimit(Resource::RLIMIT_FSIZE, soft.min(LIMIT as u64), hard).unwrap();
        let error = Pool::new(2 * LIMIT, LIMIT).err().unwrap();
        assert!(error.to_string().contains("ulimit -f"), "{error}");
    }
}
