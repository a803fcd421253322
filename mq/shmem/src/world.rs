//! The library's state between `shmem_init` and `shmem_finalize`, and its end.
//!
//! The state is never freed: exit handlers and destructors may still read symmetric memory.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use std::{process, ptr};

use halyard::Endpoint;
use halyard::one_sided::{Atomic, Context, Domain};
use halyard_bootstrap::Job;
use halyard_hal::{Peer, Span};

use crate::allocator::Allocator;
use crate::call::{Call, SUCCESS};
use crate::constants::{SHMEM_THREAD_MULTIPLE, SHMEM_THREAD_SINGLE};
use crate::group::Group;
use crate::segment::{self, Segment};
use crate::team::{self, Team, TeamHandle};
use crate::transfer::Route;
use crate::watch::Writer;
use crate::{context, program, startup};

/// What a PE knows of its job.
pub struct World {
    /// This PE's number.
    pub me: usize,
    /// How many PEs there are.
    pub size: usize,
    pub thread_level: c_int,
    /// The threads that the process has when the program has only one.
    pub fewest_threads: usize,
    pub process: u32,
    /// Whether `HALYARD_STATS` asks for counters.
    pub is_counting: bool,
    pub endpoint: Mutex<Option<Endpoint>>,
    pub domain: Domain,
    /// The endpoint's name for each PE.
    pub peers: Vec<Peer>,
    /// The PEs before this one whose machines have the same name.
    pub neighbours: Vec<usize>,
    /// The context that attaches segments and looks for dead PEs.
    pub errands: Mutex<Context>,
    /// The heap, then the program's variables.
    pub segments: Vec<Segment>,
    /// The addresses of the program's constants.
    pub constants: Vec<Range<usize>>,
    /// The teams' flags, out of reach of the program's puts.
    pub flags: Segment,
    pub allocator: Mutex<Allocator>,
    pub everyone: Arc<Team>,
}

static WORLD: OnceLock<World> = OnceLock::new();
static FINALIZED: AtomicBool = AtomicBool::new(false);
/// Apart from the world, since start-up may have to abort it, and dropping it is how a PE leaves.
static JOB: RwLock<Option<Job>> = RwLock::new(None);
/// Held while starting and while finishing.
static CHANGING: Mutex<()> = Mutex::new(());

/// Locks `mutex`. No panic unwinds out of this library, so none is ever poisoned.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_job<R>(action: impl FnOnce(Option<&Job>) -> R) -> R {
    action(JOB.read().unwrap_or_else(PoisonError::into_inner).as_ref())
}

fn set_job(job: Option<Job>) {
    *JOB.write().unwrap_or_else(PoisonError::into_inner) = job;
}

impl World {
    /// The state, or why there is none.
    #[inline]
    pub fn running() -> Result<&'static Self, &'static str> {
        match WORLD.get() {
            None => Err("called before shmem_init"),
            Some(_) if FINALIZED.load(Acquire) => Err("called after shmem_finalize"),
            Some(world) => Ok(world),
        }
    }

    /// The symmetric heap.
    pub fn heap(&self) -> &Segment {
        &self.segments[0]
    }

    /// Whether `span` lies among the program's constants.
    pub fn is_constant(&self, span: Span) -> bool {
        let start = span.address().addr();
        self.constants.iter().any(|range| range.contains(&start) && span.len() <= range.end - start)
    }

    /// Whether another thread of the program might end a wait of this one. It is slow.
    pub fn may_have_other_threads(&self) -> bool {
        program::thread_count().is_none_or(|count| count > self.fewest_threads)
    }
}

/// `shmem_init`. Calls after the first do nothing.
pub fn init(call: Call, thread_level: c_int) {
    let _changing = locked(&CHANGING);
    if WORLD.get().is_some() {
        call.world();
        return;
    }
    let threads = program::thread_count();
    set_job(Some(call.check(Job::join())));
    with_job(|job| {
        let job = job.expect("just joined");
        let world = WORLD.get_or_init(|| call.check(startup::open(job, thread_level, threads)));
        segment::open_shortcuts(&world.segments, world.is_counting);
        context::open(TeamHandle::WORLD, world.everyone.members);
        let shared = call.check(startup::shared_members(call, job, world));
        team::open(world.everyone.clone(), Team::predefined(TeamHandle::SHARED, shared, world.me));
    });
    // SAFETY: the library is linked so that it is never unloaded.
    unsafe { on_exit(finalize_at_exit, ptr::null_mut()) };
}

/// `shmem_init_thread`. Every level is served alike, so the program gets the one that it asks for.
pub unsafe fn init_thread(call: Call, requested: c_int, provided: *mut c_int) -> c_int {
    if !(SHMEM_THREAD_SINGLE..=SHMEM_THREAD_MULTIPLE).contains(&requested) {
        call.fail(format_args!("requested is {requested}, not one of the SHMEM_THREAD_ levels"));
    }
    init(call, requested);
    if !provided.is_null() {
        // SAFETY: the program's promise.
        unsafe { provided.write(call.world().thread_level) };
    }
    SUCCESS
}

/// This PE's number and how many there are. Programs go on asking after `shmem_finalize`.
#[inline]
pub fn place_in_job(call: Call) -> (c_int, c_int) {
    let world = WORLD.get().unwrap_or_else(|| call.world());
    (world.me as c_int, world.size as c_int)
}

/// `shmem_finalize`. Calls after the first do nothing.
pub fn finalize(call: Call) {
    let _changing = locked(&CHANGING);
    if FINALIZED.load(Acquire) {
        return;
    }
    let world = call.world();
    context::settle_all(call);
    Route::to(call, world.me).fetch(team::finished_flag(world), Atomic::Swap(1u64));
    // On flags of its own, so that it cannot pass for a barrier that another PE is in.
    let last = Team::predefined(TeamHandle::INVALID, world.everyone.members, world.me);
    Group::of_team(call, &last).meet(Writer::Finishing);
    context::close_all(call, None);
    // A PE that is still in that meeting would take our closing for a death.
    with_job(|job| call.check(job.map_or(Ok(()), Job::barrier)));
    FINALIZED.store(true, Release);
    let endpoint = locked(&world.endpoint).take();
    call.check(endpoint.map_or(Ok(()), Endpoint::close));
    set_job(None);
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Programs that use `start_pes` never finalize, and many others forget to. A PE that is failing
/// does not wait for the rest.
extern "C" fn finalize_at_exit(status: c_int, _: *mut c_void) {
    if status == 0 && World::running().is_ok_and(|world| world.process == process::id()) {
        finalize(Call(&"exit"));
    }
}

/// Ends the whole job with `status`, after printing `message` unless that is empty.
pub fn abort(status: c_int, message: &str) -> ! {
    with_job(|job| job.map(|job| job.abort(status, message)));
    if !message.is_empty() {
        halyard_config::error!("{message}");
    }
    // SAFETY: a null stream means all of them, and `_exit` has no preconditions.
    unsafe {
        libc::fflush(ptr::null_mut());
        libc::_exit(status)
    }
}
