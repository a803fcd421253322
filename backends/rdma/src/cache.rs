//! The process's registrations, kept for reuse.
//!
//! An entry is lent out only while its pages are sure to be the ones at its addresses: because the
//! watcher would have told of a change, because a GPU still has the same allocations there, or
//! because whoever made it, or a region around it, still holds that.
//!
//! A region's own registration is never lent, since its key must end with it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use halyard_hal::{Error, ErrorKind, Result, Rights, Span};

use crate::gpu::{Allocations, on_gpu};
use crate::library::unsupported;
use crate::memory::{Pinned, pages_of};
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
    by_dma_buf: 0,
    by_peer_memory: 0,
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
    by_dma_buf: u64,
    by_peer_memory: u64,
}

struct Entry {
    pinned: Arc<Pinned>,
    used: u64,
    guard: Guard,
}

/// What keeps an entry true.
#[derive(PartialEq)]
enum Guard {
    Region,
    /// The region at this place.
    Within(Place),
    Holder,
    Watcher,
    Gpu(Allocations),
}

impl Guard {
    /// Whether the entry goes when the [`Memory`] that made it does.
    fn is_held(&self) -> bool {
        matches!(self, Self::Region | Self::Holder)
    }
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
        let Some(place) = self.vouches_for else { return };
        let Range { start, end } = pages_of(&self.pinned.range);
        let ends_too =
            |at: &Place, it: &mut Entry| *at == place || it.guard == Guard::Within(place);
        lock().entries.extract_if((start, 0)..(end, 0), ends_too).for_each(drop);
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
    let pinned = match on_gpu(span)? {
        Some(_) => cache.pin_on_gpu(domain, range_of(span), rights)?,
        None => cache.pin(|| Pinned::new(domain, range_of(span), rights, written))?,
    };
    Ok(cache.insert(pinned, Guard::Region))
}

pub(crate) fn borrow(
    domain: &Arc<Domain>,
    span: Span,
    written: bool,
    capacity: usize,
) -> Result<Memory> {
    let wanted = range_of(span);
    if on_gpu(span)?.is_some() {
        return borrow_on_gpu(domain, &wanted, capacity);
    }
    let mut cache = lock();
    cache.drop_stale();
    if let Some(memory) = cache.find(domain, &wanted, written, &Guard::Watcher) {
        return Ok(memory);
    }
    cache.misses += 1;
    if let Some(memory) = cache.borrow_in_region(domain, &wanted, written, capacity) {
        return Ok(memory);
    }
    let pages = pages_of(&wanted);
    let watched = pages.len() <= capacity && Watcher::start().is_some_and(|it| it.watch(&pages));
    if watched {
        cache.shrink_to(capacity - pages.len());
    }
    cache.uncached += u64::from(!watched);
    let pinned = cache.pin(|| Pinned::new(domain, pages.clone(), Rights::READ, written))?;
    Ok(cache.insert(pinned, if watched { Guard::Watcher } else { Guard::Holder }))
}

/// Registers whole allocations where they fit, since programs send from many places in one.
fn borrow_on_gpu(domain: &Arc<Domain>, wanted: &Range<usize>, capacity: usize) -> Result<Memory> {
    let outside = || unsupported("a buffer runs past the end of its GPU allocation");
    let allocations = Allocations::around(wanted).ok_or_else(outside)?;
    let (mut cache, whole, guard) = (lock(), pages_of(&allocations.range), Guard::Gpu(allocations));
    if let Some(memory) = cache.find(domain, wanted, true, &guard) {
        return Ok(memory);
    }
    cache.misses += 1;
    cache.drop_freed();
    if let Some(room) = capacity.checked_sub(whole.len()) {
        cache.shrink_to(room);
        if let Ok(pinned) = cache.pin_on_gpu(domain, whole, Rights::READ) {
            return Ok(cache.insert(pinned, guard));
        }
        // The window through which the GPU shows its memory may be full.
        cache.entries.retain(|_, it| !(matches!(it.guard, Guard::Gpu(_)) && it.is_idle()));
    }
    cache.uncached += 1;
    let pinned = cache.pin_on_gpu(domain, pages_of(wanted), Rights::READ)?;
    Ok(cache.insert(pinned, Guard::Holder))
}

/// Drops the entries of a device that is closing.
pub(crate) fn forget(domain: &Arc<Domain>) {
    lock().entries.retain(|_, entry| !Arc::ptr_eq(&entry.pinned.domain, domain));
}

/// Runs `make`, and again without the idle entries if they may be what fills the memlock limit.
/// A driver pins memory for each queue that it makes.
pub fn with_room_to_pin<T>(mut make: impl FnMut() -> Result<T>) -> Result<T> {
    make().or_else(|error| {
        lock().make_way(error)?;
        make()
    })
}

/// Unpins what the program has freed. A plugin calls it when it has nothing better to do.
pub fn sweep_cache() {
    if let Ok(mut cache) = CACHE.try_lock() {
        cache.drop_stale();
        cache.drop_freed();
    }
}

/// Reports the cache's counters, which cover the whole process.
pub fn report_cache(report: &mut dyn FnMut(&str, u64)) {
    let cache = lock();
    report("registration_hits", cache.hits);
    report("registration_misses", cache.misses);
    report("registrations_uncached", cache.uncached);
    report("registrations_invalidated", cache.invalidated);
    report("registrations_by_dma_buf", cache.by_dma_buf);
    report("registrations_by_peer_memory", cache.by_peer_memory);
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

    /// Nothing reports a free on a GPU, and a registration keeps the memory from being used again.
    fn drop_freed(&mut self) {
        let before = self.entries.len();
        self.entries.retain(|_, entry| !matches!(&entry.guard, Guard::Gpu(it) if !it.are_live()));
        self.invalidated += (before - self.entries.len()) as u64;
    }

    /// An entry that covers `wanted`, and is vouched for by a holder or by the guard `valid`.
    fn find(
        &mut self,
        domain: &Arc<Domain>,
        wanted: &Range<usize>,
        write: bool,
        valid: &Guard,
    ) -> Option<Memory> {
        let mut below = self.entries.range_mut(..=(wanted.start, u64::MAX)).map(|it| it.1);
        let entry = below.rfind(|Entry { pinned, guard, .. }| {
            let allowed = pinned.writable || !write;
            let allowed =
                allowed && (guard == valid || matches!(guard, Guard::Holder | Guard::Within(_)));
            wanted.end <= pinned.range.end && Arc::ptr_eq(&pinned.domain, domain) && allowed
        })?;
        self.clock += 1;
        self.hits += 1;
        entry.used = self.clock;
        Some(Memory { pinned: entry.pinned.clone(), vouches_for: None })
    }

    /// Registers the region around `wanted` a second time: whole if it fits, since programs send from
    /// many places in one. Its pages stay where they are even if the watcher cannot see them.
    fn borrow_in_region(
        &mut self,
        domain: &Arc<Domain>,
        wanted: &Range<usize>,
        written: bool,
        capacity: usize,
    ) -> Option<Memory> {
        let (&place, region) =
            self.entries.range(..=(wanted.start, u64::MAX)).rfind(|(_, it)| {
                let is_readable =
                    it.guard == Guard::Region && it.pinned.rights.contains(Rights::READ);
                // A forked child may end its parent's region, and leave the entry here.
                let is_ours = it.pinned.domain.process == domain.process;
                is_readable && is_ours && wanted.end <= it.pinned.range.end
            })?;
        let choices = [region.pinned.range.clone(), pages_of(wanted)];
        choices.into_iter().find_map(|range| {
            self.shrink_to(capacity.checked_sub(range.len())?);
            let pinned = Pinned::new(domain, range, Rights::READ, written).ok()?;
            Some(self.insert(pinned, Guard::Within(place)))
        })
    }

    /// Runs `pin`, and again without the idle entries if they may be what fills the memlock limit.
    fn pin(&mut self, pin: impl Fn() -> Result<Pinned>) -> Result<Pinned> {
        pin().or_else(|error| {
            self.make_way(error)?;
            pin()
        })
    }

    /// Drops the idle entries if that could mend `error`, and otherwise returns it.
    fn make_way(&mut self, error: Error) -> Result<()> {
        if error.kind() != ErrorKind::Limit || !self.entries.values().any(Entry::is_idle) {
            return Err(error);
        }
        self.entries.retain(|_, entry| !entry.is_idle());
        Ok(())
    }

    fn pin_on_gpu(
        &mut self,
        domain: &Arc<Domain>,
        range: Range<usize>,
        rights: Rights,
    ) -> Result<Pinned> {
        let pinned = Pinned::on_gpu(domain, range, rights)?;
        *if pinned.is_dma_buf { &mut self.by_dma_buf } else { &mut self.by_peer_memory } += 1;
        Ok(pinned)
    }

    fn insert(&mut self, pinned: Pinned, guard: Guard) -> Memory {
        self.clock += 1;
        let (place, pinned) = ((pinned.range.start, self.clock), Arc::new(pinned));
        let vouches_for = guard.is_held().then_some(place);
        self.entries.insert(place, Entry { pinned: pinned.clone(), used: self.clock, guard });
        Memory { pinned, vouches_for }
    }

    /// Keeps the most recently used entries that fit in `room`, and leaves a place for one more.
    fn shrink_to(&mut self, mut room: usize) {
        let kept = self.entries.iter().filter(|it| !it.1.guard.is_held());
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
