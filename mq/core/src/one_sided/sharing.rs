//! Moves pages of this process, such as its static data, into a segment without moving their
//! addresses.
//!
//! A forked child would share such pages with its parent. So a fork handler copies them just
//! before the fork, and the child puts the copy in their place.

use std::cell::RefCell;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Once};
use std::{io, mem, process, slice};

use halyard_config::warn_once;
use halyard_hal::lock::{Mutex, SleepLock};
use halyard_hal::{Error, ErrorKind, Result, Span, cpu};
use nix::unistd::{Whence, lseek};

use super::probe;
use super::segment::{Pages, READ_WRITE, Segment, mmap};

#[derive(Debug)]
struct Moved {
    pages: Span,
    segment: Segment,
    /// A child inherits the list below, but not the sharing.
    process: u32,
}

static MOVED: Mutex<SleepLock, Vec<Arc<Moved>>> = Mutex::new(Vec::new());

thread_local! {
    /// For the fork that this thread is making: each copy, and where it belongs.
    static COPIES: RefCell<Vec<(Pages, Span)>> = const { RefCell::new(Vec::new()) };
}

/// Pages that are shared until it is dropped.
#[derive(Debug)]
pub(super) struct Sharing(Arc<Moved>);

impl Sharing {
    /// # Safety
    /// As for [`Domain::share`](super::Domain::share).
    pub unsafe fn begin(span: Span) -> Result<Self> {
        static HANDLERS: Once = Once::new();
        // SAFETY: the child's handler takes no lock.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let refuse = |reason| {
            let (length, address) = (span.len(), span.address());
            let message = format!("cannot share {length} bytes at {address:p}: {reason}");
            Err(Error::new(ErrorKind::Invalid, message))
        };
        let (start, page) = (span.address().addr(), cpu::page_size());
        let end = start.checked_add(span.len()).and_then(|end| end.checked_next_multiple_of(page));
        let ends = [span.part(0, 1), span.part(span.len().saturating_sub(1), 1)];
        let usable = || !span.is_empty() && ends.into_iter().all(|end| probe::usable(end, true));
        let Some(end) = end.filter(|_| usable()) else {
            return refuse("that is not a range of writable memory");
        };
        let first = span.address().wrapping_sub(start % page);
        let pages = Span::new(first, end - first.addr());

        let mut all = MOVED.lock();
        all.retain(|moved| moved.process == process::id());
        let overlaps = |other: Span| {
            other.address().addr() < end && first < other.address().wrapping_add(other.len())
        };
        if all.iter().any(|moved| overlaps(moved.pages)) {
            return refuse("one of its pages is shared already");
        }
        let segment = Segment::allocate(pages.len(), 1)?;
        let moved = Arc::new(Moved { pages, segment, process: process::id() });
        // SAFETY: the caller's promise.
        unsafe { moved.fill_and_map() }.map_err(|cause| Error::system("share memory", cause))?;
        all.push(moved.clone());
        Ok(Self(moved))
    }

    pub fn segment(&self) -> &Segment {
        &self.0.segment
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        // A private mapping of the same file holds the same bytes, so no thread's store is lost.
        // SAFETY: the pages stay mapped for good, and keep their contents.
        if self.0.process == process::id() && unsafe { self.0.map(libc::MAP_PRIVATE) }.is_ok() {
            MOVED.lock().retain(|moved| !Arc::ptr_eq(moved, &self.0));
        }
    }
}

impl Moved {
    /// Writes nothing but the segment, since our own static data may be among the pages.
    unsafe fn fill_and_map(&self) -> io::Result<()> {
        let page = cpu::page_size();
        for offset in (0..self.pages.len()).step_by(page) {
            // SAFETY: the page is readable, nobody writes it now, and the segment is as long.
            unsafe {
                let from = self.pages.address().add(offset);
                let words = slice::from_raw_parts(from.cast::<u64>(), page / 8);
                // A large array that was never touched should still cost nothing.
                if words.iter().fold(0, |any, word| any | word) != 0 {
                    cpu::copy(from, self.segment.span().address().add(offset), page);
                }
            }
        }
        // SAFETY: the file now holds what the pages do.
        unsafe { self.map(libc::MAP_SHARED) }
    }

    unsafe fn map(&self, visibility: libc::c_int) -> io::Result<()> {
        let (flags, file) = (visibility | libc::MAP_FIXED, Some(&self.segment.file));
        // SAFETY: the caller knows that the file holds what the pages do.
        unsafe { mmap(self.pages, READ_WRITE, flags, file) }.map(drop)
    }

    /// A private copy, read from the file so that its holes stay holes.
    fn copy(&self) -> io::Result<Pages> {
        let copy = Pages::map(0, self.pages.len(), READ_WRITE, None)?;
        let (file, mut offset) = (&self.segment.file, 0);
        while let Ok(data) = lseek(file, offset, Whence::SeekData) {
            let hole = lseek(file, data, Whence::SeekHole)?;
            let into = copy.0.part(data as usize, (hole - data) as usize);
            // SAFETY: `into` is inside the new mapping.
            match unsafe { libc::pread(file.as_raw_fd(), into.address().cast(), into.len(), data) }
            {
                0 => break,
                ..0 => return Err(io::Error::last_os_error()),
                read => offset = data + read as libc::off_t,
            }
        }
        Ok(copy)
    }
}

extern "C" fn before_fork() {
    // The lock may itself be among the pages, and must be free in their copy.
    let all = MOVED.lock().clone();
    for moved in all.iter().filter(|moved| moved.process == process::id()) {
        match moved.copy() {
            Ok(copy) => _ = COPIES.try_with(|copies| copies.borrow_mut().push((copy, moved.pages))),
            Err(cause) => warn_once!("a forked child shares its parent's static data: {cause}"),
        }
    }
}

extern "C" fn in_parent() {
    let _ = COPIES.try_with(RefCell::take);
}

extern "C" fn in_child() {
    for (copy, place) in COPIES.try_with(RefCell::take).unwrap_or_default() {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: the copy holds what the place did at the fork, and this is the only thread.
        unsafe {
            libc::mremap(copy.start().cast(), place.len(), place.len(), flags, place.address())
        };
        mem::forget(copy);
    }
}
