//! Learns from userfaultfd when memory is unmapped, moved or discarded, by whatever call.
//!
//! The kernel holds such a call until its event has been read. So the reader is a thread of its own
//! that never allocates or frees, and nobody does while holding the lock that it takes.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{io, mem, thread};

use halyard_config::{info, warn};
use halyard_hal::{Descriptor, without_signals};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

// From linux/userfaultfd.h.
const USER_MODE_ONLY: libc::c_int = 1;
const API: u64 = 0xaa;
const FEATURE_WRITE_PROTECT: u64 = 1 << 0;
const FEATURES_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;
const IOCTL_REGISTER: u8 = 0x00;
const IOCTL_ZERO_PAGE: u8 = 0x04;
const IOCTL_API: u8 = 0x3f;

static WATCHER: OnceLock<Option<Watcher>> = OnceLock::new();

pub(crate) struct Watcher {
    events: Descriptor,
    changes: Mutex<Changes>,
    reading: AtomicBool,
}

/// The ranges that have changed. Once it is full, the last one grows to cover each new one.
#[derive(Default)]
struct Changes {
    ranges: [Range<usize>; 32],
    count: usize,
}

impl Watcher {
    /// The process's watcher, started if need be, or `None` if the system allows none.
    pub fn start() -> Option<&'static Self> {
        let mut first = false;
        let watcher = WATCHER.get_or_init(|| {
            first = true;
            Self::new().inspect_err(explain).ok()
        });
        let watcher = watcher.as_ref()?;
        if first {
            watcher.spawn().inspect_err(explain).ok()?;
        }
        Self::running()
    }

    /// The process's watcher, if it has been started.
    pub fn running() -> Option<&'static Self> {
        WATCHER.get()?.as_ref().filter(|watcher| watcher.reading.load(Acquire))
    }

    fn new() -> io::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: the call takes no pointers.
        let open =
            |flags: i32| Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) });
        let number = open(flags | USER_MODE_ONLY).or_else(|_| open(flags))?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let events = Descriptor::new(unsafe { OwnedFd::from_raw_fd(number as i32) });
        let this = Self { events, changes: Mutex::default(), reading: AtomicBool::new(false) };
        this.control(IOCTL_API, [API, FEATURE_WRITE_PROTECT | FEATURES_REMAP_REMOVE_UNMAP, 0])?;
        Ok(this)
    }

    fn spawn(&'static self) -> io::Result<()> {
        let builder = thread::Builder::new().name("halyard-unmap".into()).stack_size(128 << 10);
        without_signals(|| builder.spawn(|| self.read_events()))?;
        // A thread frees memory as it starts, so nothing may be watched before then.
        while !self.reading.load(Acquire) {
            thread::yield_now();
        }
        Ok(())
    }

    fn control<const N: usize>(&self, number: u8, mut words: [u64; N]) -> nix::Result<()> {
        let request = libc::_IOWR::<[u64; N]>(API as u32, number.into());
        // SAFETY: the request states the size of the array, which is all that it reads and writes.
        Errno::result(unsafe { libc::ioctl(self.events.as_raw_fd(), request, &mut words) })?;
        Ok(())
    }

    fn changes(&self) -> MutexGuard<'_, Changes> {
        self.changes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_events(&self) {
        self.reading.store(true, Release);
        loop {
            _ = poll(&mut [PollFd::new(self.events.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            // Reading lets the unmapping thread go on. It must then wait here for the record.
            let (mut changes, mut event) = (self.changes(), [0; 32]);
            match nix::unistd::read(&self.events, &mut event) {
                Ok(32) => {}
                Err(Errno::EAGAIN | Errno::EINTR) => continue,
                _ => return,
            }
            let word = |index: usize| usize::from_ne_bytes(event.as_chunks().0[index]);
            let end = if event[0] == EVENT_REMAP { word(1) + word(3) } else { word(2) };
            let (count, mut range) = (changes.count, word(1)..end);
            if count == changes.ranges.len() {
                let last = &changes.ranges[count - 1];
                range = last.start.min(range.start)..last.end.max(range.end);
            } else {
                changes.count += 1;
            }
            let last = changes.count - 1;
            changes.ranges[last] = range;
        }
    }

    /// Starts watching `pages`, and says whether every change to them will be seen.
    pub fn watch(&self, pages: &Range<usize>) -> bool {
        // Watching only part of a mapping would split it, and make the program's `mremap` fail.
        // No page is ever protected, so this mode brings the events and no faults.
        let watch = |all: Range<usize>| {
            self.control(
                IOCTL_REGISTER,
                [all.start as u64, all.len() as u64, MODE_WRITE_PROTECT, 0],
            )
        };
        let watched = private_mappings_around(pages).is_some_and(|all| watch(all).is_ok());
        if !watched {
            static EXPLAINED: std::sync::Once = std::sync::Once::new();
            EXPLAINED.call_once(|| {
                info!("shared, file-backed or unwatchable memory is registered for each transfer");
            });
        }
        watched
    }

    /// Passes on every range that has changed since the last call.
    pub fn take_changes(&self, mut changed: impl FnMut(&Range<usize>)) {
        // One thread may be given addresses that another has unmapped, before the event for that has
        // been raised. For that time the kernel answers even an empty request with "try again".
        loop {
            match self.control(IOCTL_ZERO_PAGE, [0; 4]) {
                Err(Errno::EAGAIN) => thread::yield_now(),
                Err(Errno::EINVAL) => break,
                // The descriptor is no longer ours, as after a fork.
                _ => return changed(&(0..usize::MAX)),
            }
        }
        let changes = mem::take(&mut *self.changes());
        changes.ranges[..changes.count].iter().for_each(changed);
    }
}

fn explain(cause: &io::Error) {
    warn!(
        "userfaultfd cannot watch memory here ({cause}), so each long message registers its \
         buffer anew. HALYARD_RDMA_CACHE_BYTES=0 accepts that"
    );
}

/// The whole of the mappings that hold `pages`, if all are private and anonymous. Others can lose
/// their pages with no event, as when a file is cut short.
fn private_mappings_around(pages: &Range<usize>) -> Option<Range<usize>> {
    let mut first = None;
    for line in BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n') {
        let line = line.ok()?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let end = usize::from_str_radix(end, 16).ok()?;
        if end <= pages.start {
            continue;
        }
        let private = fields.next()?.ends_with('p');
        if !private || (fields.nth(2)? != "0" && fields.next() != Some("/anon_hugepage")) {
            return None;
        }
        let first = *first.get_or_insert(usize::from_str_radix(start, 16).ok()?);
        if end >= pages.end {
            return Some(first..end);
        }
    }
    None
}
