//! Contexts: a numbering of PEs, and a stream for the operations that cannot use mapped memory.
//!
//! A handle is an index into a fixed table, so any value can be checked. Only the stream has a
//! lock, so threads that use mapped memory never wait for each other.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{self, AtomicBool, AtomicIsize, AtomicUsize};

use halyard::one_sided::Context;
use halyard_hal::Result;

use crate::call::{Call, FAILURE, SUCCESS};
use crate::constants::{SHMEM_CTX_NOSTORE, SHMEM_CTX_PRIVATE, SHMEM_CTX_SERIALIZED};
use crate::members::Members;
use crate::segment;
use crate::team::{self, TeamHandle};
use crate::world::{World, locked};

/// How many contexts a program may create.
const LIMIT: usize = 1024;

/// `shmem_ctx_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct ContextHandle(usize);

/// Aligned so that the streams of two threads share no cache line.
#[repr(align(64))]
struct Slot {
    /// Zero while the slot is free.
    size: AtomicUsize,
    start: AtomicUsize,
    stride: AtomicIsize,
    team: AtomicUsize,
    /// Whether the stream has been used since the last quiet.
    unsettled: AtomicBool,
    stream: Mutex<Option<Box<Stream>>>,
}

struct Stream {
    context: Context,
    /// For each PE, whether an operation has been aimed at it.
    targets: Box<[bool]>,
}

impl Stream {
    fn new(world: &World) -> Box<Self> {
        Box::new(Self { context: world.domain.context(), targets: vec![false; world.size].into() })
    }

    fn quiet(&mut self, call: Call) {
        let Err(error) = self.context.quiet() else { return };
        // The error has only the endpoint's number for a dead peer, which is not the PE's.
        for pe in (0..self.targets.len()).filter(|&pe| self.targets[pe]) {
            call.check_at(pe, self.context.check_peer(call.world().peers[pe]));
        }
        call.fail(error)
    }
}

static SLOTS: [Slot; LIMIT + 2] = [const {
    Slot {
        size: AtomicUsize::new(0),
        start: AtomicUsize::new(0),
        stride: AtomicIsize::new(0),
        team: AtomicUsize::new(0),
        unsettled: AtomicBool::new(false),
        stream: Mutex::new(None),
    }
}; LIMIT + 2];

/// No slot from this one on has ever been used.
static SLOTS_USED: AtomicUsize = AtomicUsize::new(0);

impl ContextHandle {
    /// `SHMEM_CTX_INVALID`.
    pub const INVALID: Self = Self(0);
    /// `SHMEM_CTX_DEFAULT`.
    pub const DEFAULT: Self = Self(1);

    /// The job's number for `pe` of this context's team, if both are valid.
    #[inline(always)]
    fn translate(self, pe: c_int) -> Option<usize> {
        let slot = SLOTS.get(self.0)?;
        let (index, size) = (pe as u32 as usize, slot.size.load(Acquire));
        if index >= size {
            return None;
        }
        if self == Self::DEFAULT {
            return Some(index);
        }
        let (start, stride) = (slot.start.load(Relaxed), slot.stride.load(Relaxed));
        Some(Members { start, stride, size }.pe(index))
    }

    /// The fast path: where the `length` bytes at `address` of `pe` are, if every argument is
    /// right and they are already mapped.
    #[inline(always)]
    pub fn mapped(self, address: *const u8, length: usize, pe: c_int) -> Option<*mut u8> {
        // SAFETY: a context exists only once the library runs, and its members are PEs of the job.
        unsafe { segment::mapped(address, length, self.translate(pe)?) }
    }

    /// The job's number for the argument `pe`.
    pub fn pe(self, call: Call, pe: c_int) -> usize {
        self.translate(pe).unwrap_or_else(|| {
            let last = self.slot(call).size.load(Relaxed) - 1;
            let whose = if self == Self::DEFAULT { "the job" } else { "the context's team" };
            call.fail(format_args!("pe is {pe}, but {whose} has PEs 0 to {last}"))
        })
    }

    #[inline]
    fn slot(self, call: Call) -> &'static Slot {
        SLOTS.get(self.0).filter(|slot| slot.size.load(Acquire) != 0).unwrap_or_else(|| {
            call.world();
            match self {
                Self::INVALID => call.fail("ctx is SHMEM_CTX_INVALID"),
                _ => call.fail(format_args!("ctx is {:#x}, not a context that exists", self.0)),
            }
        })
    }

    /// Starts `operation`, which is aimed at `pe`, on this context's stream.
    pub fn run<T>(
        self,
        call: Call,
        pe: usize,
        operation: impl FnOnce(&mut Context) -> Result<T>,
    ) -> T {
        let slot = self.slot(call);
        let mut stream = locked(&slot.stream);
        slot.unsettled.store(true, Relaxed);
        let stream = stream.get_or_insert_with(|| Stream::new(call.world()));
        stream.targets[pe] = true;
        call.check_at(pe, operation(&mut stream.context))
    }

    /// Completes the operations that went through the stream.
    #[inline]
    pub fn settle(self, call: Call) {
        let slot = self.slot(call);
        // Acquire: if another thread has just settled our gets, we must see what they fetched.
        if slot.unsettled.load(Acquire) {
            slot.settle(call);
        }
    }
}

impl Slot {
    fn settle(&self, call: Call) {
        let mut stream = locked(&self.stream);
        stream.iter_mut().for_each(|stream| stream.quiet(call));
        self.unsettled.store(false, Release);
    }

    fn close(&self, call: Call) {
        self.settle(call);
        *locked(&self.stream) = None;
        self.size.store(0, Release);
        self.team.store(TeamHandle::INVALID.0, Release);
    }
}

/// Takes the first free slot. The first call of all thus makes the default context.
pub fn open(team: TeamHandle, members: Members) -> Option<ContextHandle> {
    let claim = |slot: &Slot| slot.team.compare_exchange(0, team.0, Acquire, Relaxed).is_ok();
    let (index, slot) = SLOTS.iter().enumerate().skip(1).find(|(_, slot)| claim(slot))?;
    SLOTS_USED.fetch_max(index + 1, Relaxed);
    slot.start.store(members.start, Relaxed);
    slot.stride.store(members.stride, Relaxed);
    slot.size.store(members.size, Release);
    Some(ContextHandle(index))
}

fn used_slots() -> impl Iterator<Item = &'static Slot> {
    SLOTS.iter().take(SLOTS_USED.load(Relaxed)).skip(1)
}

/// Completes the operations of every context.
pub fn settle_all(call: Call) {
    used_slots().for_each(|slot| slot.settle(call));
}

/// Destroys the contexts of `team`, or all of them.
pub fn close_all(call: Call, team: Option<TeamHandle>) {
    let is_doomed = |slot: &&Slot| team.is_none_or(|team| slot.team.load(Relaxed) == team.0);
    used_slots().filter(is_doomed).for_each(|slot| slot.close(call));
}

/// Moves pending operations forward in a wait, since what it awaits may be the answer to one.
#[inline]
pub fn progress_all() -> bool {
    used_slots().filter(|slot| slot.unsettled.load(Relaxed)).fold(false, |moved, slot| {
        let stream = slot.stream.try_lock();
        moved
            | stream.is_ok_and(|mut stream| stream.as_mut().is_some_and(|it| it.context.progress()))
    })
}

/// `shmem_team_create_ctx`. The options are promises that no path here needs.
pub unsafe fn create(call: Call, team: TeamHandle, options: i64, out: *mut ContextHandle) -> c_int {
    let known = i64::from(SHMEM_CTX_SERIALIZED | SHMEM_CTX_PRIVATE | SHMEM_CTX_NOSTORE);
    let found = team::find(call, "team", team).filter(|_| options & !known == 0);
    let handle = found.and_then(|found| open(team, found.members));
    // SAFETY: the program's promise.
    unsafe { call.store("ctx", out, handle.unwrap_or(ContextHandle::INVALID)) };
    handle.map_or(FAILURE, |_| SUCCESS)
}

/// `shmem_ctx_destroy`.
pub fn destroy(call: Call, context: ContextHandle) {
    match context {
        ContextHandle::INVALID => {}
        ContextHandle::DEFAULT => call.fail("ctx is SHMEM_CTX_DEFAULT, which cannot be destroyed"),
        _ => context.slot(call).close(call),
    }
}

/// `shmem_ctx_get_team`.
pub unsafe fn get_team(call: Call, context: ContextHandle, out: *mut TeamHandle) -> c_int {
    let team = (context != ContextHandle::INVALID).then(|| context.slot(call).team.load(Relaxed));
    // SAFETY: the program's promise.
    unsafe { call.store("team", out, team.map_or(TeamHandle::INVALID, TeamHandle)) };
    team.map_or(FAILURE, |_| SUCCESS)
}

/// `shmem_ctx_fence`.
#[inline]
pub fn fence(call: Call, context: ContextHandle) {
    if context != ContextHandle::INVALID {
        let slot = context.slot(call);
        if slot.unsettled.load(Acquire) {
            locked(&slot.stream).iter_mut().for_each(|stream| stream.context.fence());
        }
        atomic::fence(Release);
    }
}

/// `shmem_ctx_quiet`.
#[inline]
pub fn quiet(call: Call, context: ContextHandle) {
    if context != ContextHandle::INVALID {
        context.settle(call);
        // Stores to mapped memory must be visible before any later load of ours.
        atomic::fence(SeqCst);
    }
}
