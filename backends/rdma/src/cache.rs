//! The process's registrations, kept for reuse.
//!
//! An entry is lent out only while its pages are sure to be the ones at its addresses: because the
//! watcher would have told of a change, or because whoever made it still holds it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use halyard_hal::{ErrorKind, Result, Rights, Span, cpu};

use crate::memory::Pinned;
use crate::nic::Domain;
use crate::watcher::Watcher;

/// The most entries, which bounds a search and our share of the device's keys.
const MAX_ENTRIES: usize = 1024;

static CACHE: Mutex<Cache> = Mutex::new(Cache {
    entries: BTreeMap::new(),
    clock: 0,
    hits: 0,
    misses: 0,
    uncached: 0,
    invalidated: 0,
});

/// An entry's first address, and when it was made.
type Place = (usize, u64);

struct Cache {
    entries: BTreeMap<Place, Entry>,
    clock: u64,
    hits: u64,
    misses: u64,
    uncached: u64,
    invalidated: u64,
}

struct Entry {
    pinned: Arc<Pinned>,
    used: u64,
    guard: Guard,
}

/// What keeps an entry true.
#[derive(Clone, Copy, PartialEq)]
enum Guard {
    Holder,
    Watcher,
}

impl Entry {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.pinned) == 1
    }
}

/// Memory that stays registered for as long as this is held.
pub struct Memory {
    pinned: Arc<Pinned>,
    /// The entry that is true only while this is held.
    vouches_for: Option<Place>,
}

impl Memory {
    /// The key for our own work requests.
    #[inline]
    pub fn local_key(&self) -> u32 {
        self.pinned.local_key
    }

    /// The key for peers'.
    #[inline]
    pub fn remote_key(&self) -> u32 {
        self.pinned.remote_key
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(place) = self.vouches_for {
            lock().entries.remove(&place);
        }
    }
}

fn lock() -> MutexGuard<'static, Cache> {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A device refuses to register nothing, so an empty span stands for one byte.
fn range_of(span: Span) -> Range<usize> {
    span.address().addr()..span.address().addr() + span.len().max(1)
}

pub(crate) fn register(domain: &Arc<Domain>, span: Span, rights: Rights) -> Result<Memory> {
    let written = rights.intersects(Rights::WRITE | Rights::ATOMIC);
    let mut cache = lock();
    let pinned = cache.pin(|| Pinned::new(domain, range_of(span), rights, written))?;
    Ok(cache.insert(pinned, Guard::Holder))
}

pub(crate) fn borrow(
    domain: &Arc<Domain>,
    span: Span,
    written: bool,
    capacity: usize,
) -> Result<Memory> {
    let (mut cache, wanted, page) = (lock(), range_of(span), cpu::page_size());
    cache.drop_stale();
    if let Some(memory) = cache.find(domain, &wanted, written) {
        return Ok(memory);
    }
    cache.misses += 1;
    let pages = wanted.start / page * page..wanted.end.next_multiple_of(page);
    let watched = pages.len() <= capacity && Watcher::start().is_some_and(|it| it.watch(&pages));
    if watched {
        cache.shrink_to(capacity - pages.len());
    }
    cache.uncached += u64::from(!watched);
    let pinned = cache.pin(|| Pinned::new(domain, pages.clone(), Rights::READ, written))?;
    Ok(cache.insert(pinned, if watched { Guard::Watcher } else { Guard::Holder }))
}

/// Drops the entries of a device that is closing.
pub(crate) fn forget(domain: &Arc<Domain>) {
    lock().entries.retain(|_, entry| !Arc::ptr_eq(&entry.pinned.domain, domain));
}

/// Unpins what the program has freed. A plugin calls it when it has nothing better to do.
pub fn sweep_cache() {
    if let Ok(mut cache) = CACHE.try_lock() {
        cache.drop_stale();
    }
}

/// Reports the cache's counters, which cover the whole process.
pub fn report_cache(report: &mut dyn FnMut(&str, u64)) {
    let cache = lock();
    report("registration_hits", cache.hits);
    report("registration_misses", cache.misses);
    report("registrations_uncached", cache.uncached);
    report("registrations_invalidated", cache.invalidated);
}

impl Cache {
    fn drop_stale(&mut self) {
        let Some(watcher) = Watcher::running() else { return };
        let before = self.entries.len();
        watcher.take_changes(|changed| {
            self.entries.retain(|_, Entry { pinned, guard, .. }| {
                let apart = pinned.range.end <= changed.start || changed.end <= pinned.range.start;
                apart || *guard != Guard::Watcher
            });
        });
        self.invalidated += (before - self.entries.len()) as u64;
    }

    fn find(&mut self, domain: &Arc<Domain>, wanted: &Range<usize>, write: bool) -> Option<Memory> {
        let mut below = self.entries.range_mut(..=(wanted.start, u64::MAX)).map(|it| it.1);
        let entry = below.rfind(|Entry { pinned, .. }| {
            let allowed = pinned.rights.contains(Rights::READ) && (pinned.writable || !write);
            wanted.end <= pinned.range.end && Arc::ptr_eq(&pinned.domain, domain) && allowed
        })?;
        self.clock += 1;
        self.hits += 1;
        entry.used = self.clock;
        Some(Memory { pinned: entry.pinned.clone(), vouches_for: None })
    }

    /// Runs `pin`, and again without the idle entries if they may be what fills the memlock limit.
    fn pin(&mut self, pin: impl Fn() -> Result<Pinned>) -> Result<Pinned> {
        pin().or_else(|error| {
            if error.kind() != ErrorKind::Limit {
                return Err(error);
            }
            self.entries.retain(|_, entry| !entry.is_idle());
            pin()
        })
    }

    fn insert(&mut self, pinned: Pinned, guard: Guard) -> Memory {
        self.clock += 1;
        let (place, pinned) = ((pinned.range.start, self.clock), Arc::new(pinned));
        self.entries.insert(place, Entry { pinned: pinned.clone(), used: self.clock, guard });
        Memory { pinned, vouches_for: (guard == Guard::Holder).then_some(place) }
    }

    /// Keeps the most recently used entries that fit in `room`, and leaves a place for one more.
    fn shrink_to(&mut self, mut room: usize) {
        let kept = self.entries.iter().filter(|it| it.1.guard != Guard::Holder);
        let mut kept: Vec<_> = kept.map(|(&at, it)| (it.used, it.pinned.range.len(), at)).collect();
        kept.sort_unstable();
        for (count, (_, bytes, place)) in (1..).zip(kept.into_iter().rev()) {
            match room.checked_sub(bytes).filter(|_| count < MAX_ENTRIES) {
                Some(left) => room = left,
                None => _ = self.entries.remove(&place),
            }
        }
    }
}
