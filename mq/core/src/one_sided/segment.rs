//! Memory that local peers map: the owner's [`Segment`] and a peer's [`View`] of it.
//!
//! A segment is an anonymous file of whole pages, then one page whose first word says that the
//! owner has revoked it. Its size is sealed, so no access to a mapping of it can fault.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use halyard_hal::{Descriptor, Error, ErrorKind, MemoryKind, Result, Span, cpu};
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};

use super::key::{Access, Key, Refusal, Verdict};

pub(super) const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// Pages that are unmapped on drop.
#[derive(Debug)]
pub(super) struct Pages(pub Span);

impl Pages {
    /// Maps the start of `file`, or new private memory, at `hint` if that is free.
    pub fn map(
        hint: usize,
        length: usize,
        protection: c_int,
        file: Option<&Descriptor>,
    ) -> io::Result<Self> {
        let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let flags = if file.is_some() { libc::MAP_SHARED } else { private };
        // SAFETY: without `MAP_FIXED` it replaces nothing.
        unsafe { mmap(Span::new(hint as *const u8, length), protection, flags, file) }.map(Self)
    }

    /// Maps all of a file from a peer, which must hold `length` bytes or more for good.
    pub fn map_sealed(file: &Descriptor, length: usize, protection: c_int) -> io::Result<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GET_SEALS)?);
        let size = nix::sys::stat::fstat(file)?.st_size as usize;
        if !seals.contains(SealFlag::F_SEAL_SHRINK) || size < length {
            return Err(io::Error::other("the peer's file is short or may shrink"));
        }
        Self::map(0, length, protection, Some(file))
    }

    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.0.address()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this value owns the range.
        unsafe { libc::munmap(self.start().cast(), self.0.len()) };
    }
}

/// # Safety
/// With `MAP_FIXED`, what is mapped `at` may be replaced.
pub(super) unsafe fn mmap(
    at: Span,
    protection: c_int,
    flags: c_int,
    file: Option<&Descriptor>,
) -> io::Result<Span> {
    let file = file.map_or(-1, Descriptor::as_raw_fd);
    // SAFETY: the caller's promise.
    match unsafe { libc::mmap(at.address().cast(), at.len(), protection, flags, file, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        start => Ok(Span::new(start.cast(), at.len()).with_kind(MemoryKind::Host)),
    }
}

/// Where the word of revocation is, after `length` bytes of data, and where the file ends.
fn layout(length: usize) -> io::Result<(usize, usize)> {
    let page = cpu::page_size();
    let end = length.checked_next_multiple_of(page).and_then(|data| data.checked_add(page));
    end.map(|end| (end - page, end)).ok_or_else(|| io::ErrorKind::OutOfMemory.into())
}

/// The owner's mapping of a segment.
#[derive(Debug)]
pub(super) struct Segment {
    pub file: Descriptor,
    data: Span,
    revoked: usize,
    _reserved: Pages,
}

impl Segment {
    pub fn allocate(length: usize, alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() {
            let message = format!("an alignment of {alignment} is not a power of two");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let create = || {
            let (revoked, end) = layout(length)?;
            let reserved = Pages::map(0, end.saturating_add(alignment - 1), libc::PROT_NONE, None)?;
            let file = Descriptor::memory(c"halyard-region", end)?;
            let place = reserved.0.part(reserved.start().align_offset(alignment), end);
            let flags = libc::MAP_SHARED | libc::MAP_FIXED;
            // SAFETY: the place is inside the new reservation.
            let data = unsafe { mmap(place, READ_WRITE, flags, Some(&file)) }?.part(0, length);
            io::Result::Ok(Self { file, data, revoked, _reserved: reserved })
        };
        create().map_err(|cause| Error::system(format_args!("allocate {length} bytes"), cause))
    }

    pub fn span(&self) -> Span {
        self.data
    }

    /// Makes operations through every view fail.
    pub fn revoke(&self) {
        // SAFETY: the word is in the mapping, aligned, and only used atomically.
        unsafe { AtomicU32::from_ptr(self.data.address().add(self.revoked).cast()) }
            .store(1, SeqCst);
    }

    /// Gives the data's pages back now, though peers may keep their views.
    pub fn discard(&self) {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // If it is refused, the pages go with the last view.
        let _ = fallocate(&self.file, punch, 0, self.revoked as libc::off_t);
    }
}

/// A peer's mapping of a segment.
#[derive(Debug)]
pub(super) struct View {
    /// The key as its owner states it.
    pub key: Key,
    skip: usize,
    revoked: usize,
    pages: Pages,
}

impl View {
    /// Maps the region of `key`, which begins `skip` bytes into `file`.
    pub fn map(file: &Descriptor, key: Key, skip: usize) -> io::Result<Self> {
        let (revoked, end) = layout(skip.saturating_add(key.length as usize))?;
        let read_only = key.rights == super::Rights::READ;
        let protection = if read_only { libc::PROT_READ } else { READ_WRITE };
        Ok(Self { key, skip, revoked, pages: Pages::map_sealed(file, end, protection)? })
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        // SAFETY: `skip` is within the mapping, which is not at null.
        unsafe { NonNull::new_unchecked(self.pages.start().add(self.skip)) }
    }

    #[inline(always)]
    pub fn is_revoked(&self) -> bool {
        // SAFETY: the word is in the mapping and aligned; a relaxed load needs no write access.
        let word = unsafe { &*self.pages.start().add(self.revoked).cast::<AtomicU32>() };
        word.load(Relaxed) != 0
    }

    /// The address of `access` in this process, if it is allowed.
    #[inline(always)]
    pub fn admit(&self, access: Access) -> Verdict<*mut u8> {
        if self.is_revoked() {
            return Err(Refusal::Key);
        }
        access.aligned(self.start().as_ptr().wrapping_add(self.key.admit(access)?))
    }
}
