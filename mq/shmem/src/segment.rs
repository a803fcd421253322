//! Symmetric memory: turns a local address into the same place at another PE.
//!
//! A PE's copy of a segment is attached, and mapped if it can be, when it is first used. From then
//! on [`mapped`] finds it with a few loads and no lock.

use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use halyard::one_sided::{AtomicDomain, Key, Location, Region, Remote};
use halyard_hal::Span;

use crate::call::Call;
use crate::world::{World, locked};

/// Memory of which every PE has a copy: the heap, static data, or the teams' flags.
pub struct Segment {
    region: Region,
    /// `None` for a PE that runs another program.
    keys: Box<[Option<Key>]>,
    remotes: Box<[OnceLock<Remote>]>,
    /// Where each PE's copy is in this process, or null.
    starts: Box<[AtomicPtr<u8>]>,
}

impl Segment {
    /// Joins this PE's `region` with those that `keys` describe.
    pub fn new(region: Region, keys: impl Iterator<Item = Option<Key>>, me: usize) -> Self {
        let length = region.key().length();
        let keys: Box<[_]> = keys.map(|key| key.filter(|key| key.length() == length)).collect();
        let starts: Box<[_]> = keys.iter().map(|_| AtomicPtr::default()).collect();
        if takes_our_atomics(&region.key()) {
            starts[me].store(region.span().address(), Relaxed);
        }
        Self { region, remotes: keys.iter().map(|_| OnceLock::new()).collect(), keys, starts }
    }

    /// This PE's copy.
    pub fn start(&self) -> *mut u8 {
        self.region.span().address()
    }

    /// Its length in bytes.
    pub fn length(&self) -> usize {
        self.region.span().len()
    }

    /// Whether `pe` has a copy.
    pub fn is_at(&self, pe: usize) -> bool {
        self.keys.get(pe).is_some_and(Option::is_some)
    }

    /// The copy at `pe`.
    pub fn remote(&self, call: Call, pe: usize) -> &Remote {
        self.remotes[pe].get_or_init(|| {
            let Some(key) = &self.keys[pe] else {
                call.fail(format_args!("PE {pe} runs another program, whose static data differs"))
            };
            let world = call.world();
            let remote = call.check_at(pe, locked(&world.errands).attach(world.peers[pe], key));
            if let Some(start) = remote.pointer().filter(|_| takes_our_atomics(key)) {
                _ = self.starts[pe].compare_exchange(
                    ptr::null_mut(),
                    start.as_ptr(),
                    Release,
                    Relaxed,
                );
            }
            halyard_config::debug!(
                "attached {} bytes of PE {pe}: {:?}",
                key.length(),
                remote.pointer()
            );
            remote
        })
    }
}

/// Atomics from two domains would not be atomic with each other.
fn takes_our_atomics(key: &Key) -> bool {
    key.atomic_domain() == AtomicDomain::Cpu
}

/// A symmetric address.
#[derive(Clone, Copy)]
pub struct Place {
    pub segment: &'static Segment,
    pub offset: usize,
}

/// The way to a place at one PE.
pub enum Reach {
    /// Loads and stores.
    Mapped(*mut u8),
    /// A context.
    Remote(Location<'static>),
}

impl Place {
    /// The place at `address`, if that is symmetric.
    pub fn find(world: &'static World, address: *const u8) -> Option<Self> {
        world.segments.iter().find_map(|segment| {
            let offset = address.addr().wrapping_sub(segment.start().addr());
            (offset < segment.length()).then_some(Self { segment, offset })
        })
    }

    /// The place of the argument `name`, which must be symmetric for `length` bytes.
    pub fn of(call: Call, name: &str, address: *const u8, length: usize) -> Self {
        let Some(place) = Self::find(call.world(), address) else {
            call.fail(format_args!(
                "{name} is {address:p}, which is not symmetric: it is neither in the symmetric \
                 heap nor a global or static variable of the main program"
            ))
        };
        let room = place.segment.length() - place.offset;
        if length > room {
            call.fail(format_args!(
                "{name} is {address:p}, where symmetric memory ends after {room} of the {length} \
                 bytes needed"
            ));
        }
        place
    }

    /// The place of `count` variables that must be symmetric and aligned.
    pub fn of_words<T>(call: Call, name: &str, address: *const T, count: usize) -> Self {
        let place = Self::of(call, name, address.cast(), count.saturating_mul(size_of::<T>()));
        if !address.is_aligned() {
            let alignment = align_of::<T>();
            call.fail(format_args!("{name} is {address:p}, not a multiple of {alignment} bytes"));
        }
        place
    }

    /// The place this many bytes on, which the caller knows to be in the segment.
    #[inline]
    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }

    /// Its address at this PE.
    #[inline]
    pub fn local(self) -> *mut u8 {
        self.segment.start().wrapping_add(self.offset)
    }

    /// Its address in the copy of `pe`, if that is mapped or can be.
    #[inline]
    pub fn pointer(self, call: Call, pe: usize) -> Option<*mut u8> {
        let start = || NonNull::new(self.segment.starts[pe].load(Acquire));
        let start = start().or_else(|| {
            self.segment.remote(call, pe);
            start()
        })?;
        Some(start.as_ptr().wrapping_add(self.offset))
    }

    /// Its name for a context.
    pub fn location(self, call: Call, pe: usize) -> Location<'static> {
        self.segment.remote(call, pe).at(self.offset)
    }

    /// The best way to it at `pe`, for an access of `length` bytes.
    #[inline]
    pub fn reach(self, call: Call, pe: usize, length: usize) -> Reach {
        let Some(pointer) = self.pointer(call, pe) else {
            return Reach::Remote(self.location(call, pe));
        };
        count_mapped(length);
        Reach::Mapped(pointer)
    }
}

/// Symmetric memory that is only read, which may be one of the program's constants.
#[derive(Clone, Copy)]
pub enum Source {
    /// Each PE has its own.
    Variable(Place),
    /// It is the same at every PE, so this one's serves.
    Constant(*const u8),
}

impl Source {
    /// The argument `source`, which must be symmetric for `length` bytes.
    pub fn of(call: Call, address: *const u8, length: usize) -> Self {
        if length == 0 || call.world().is_constant(Span::new(address, length)) {
            return Self::Constant(address);
        }
        Self::Variable(Place::of(call, "source", address, length))
    }

    /// As [`Place::plus`].
    pub fn plus(self, bytes: usize) -> Self {
        match self {
            Self::Variable(place) => Self::Variable(place.plus(bytes)),
            Self::Constant(address) => Self::Constant(address.wrapping_add(bytes)),
        }
    }

    /// As [`Place::reach`].
    pub fn reach(self, call: Call, pe: usize, length: usize) -> Reach {
        match self {
            Self::Variable(place) => place.reach(call, pe, length),
            Self::Constant(address) => Reach::Mapped(address.cast_mut()),
        }
    }
}

/// What [`mapped`] needs of a segment, at a fixed address. It is empty until start-up fills it.
struct Shortcut {
    start: AtomicUsize,
    length: AtomicUsize,
    starts: AtomicPtr<AtomicPtr<u8>>,
}

/// The heap, then the first segment of static data: few programs have a second.
static SHORTCUTS: [Shortcut; 2] = [const {
    Shortcut {
        start: AtomicUsize::new(0),
        length: AtomicUsize::new(0),
        starts: AtomicPtr::new(ptr::null_mut()),
    }
}; 2];

static COUNTING: AtomicBool = AtomicBool::new(false);

/// Lets [`mapped`] find the first of `segments`. Mapped accesses are counted only on request,
/// since a count that threads share costs more than the access.
pub fn open_shortcuts(segments: &'static [Segment], counting: bool) {
    COUNTING.store(counting, Relaxed);
    for (shortcut, segment) in SHORTCUTS.iter().zip(segments) {
        shortcut.starts.store(segment.starts.as_ptr().cast_mut(), Relaxed);
        shortcut.start.store(segment.start().addr(), Relaxed);
        shortcut.length.store(segment.length(), Relaxed);
    }
}

/// Where the `length` bytes at `address` of `pe` are, if they are symmetric and already mapped.
///
/// # Safety
/// The library has started, and `pe` is one of the job's.
#[inline(always)]
pub unsafe fn mapped(address: *const u8, length: usize, pe: usize) -> Option<*mut u8> {
    for shortcut in &SHORTCUTS {
        let offset = address.addr().wrapping_sub(shortcut.start.load(Relaxed));
        if offset.checked_add(length).is_some_and(|end| end <= shortcut.length.load(Relaxed)) {
            let starts = NonNull::new(shortcut.starts.load(Relaxed))?;
            // SAFETY: the table has an entry for each PE, and lives for ever.
            let start = NonNull::new(unsafe { starts.add(pe).as_ref() }.load(Acquire))?;
            return Some(start.as_ptr().wrapping_add(offset));
        }
    }
    None
}

/// Counts an access of `length` bytes to mapped memory.
#[inline(always)]
pub fn count_mapped(length: usize) {
    #[cold]
    #[inline(never)]
    extern "C" fn count(length: usize) {
        _ = World::running().map(|world| world.domain.count_mapped(1, length as u64));
    }
    if COUNTING.load(Relaxed) {
        count(length);
    }
}
