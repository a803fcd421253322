//! Waits on memory that another PE is to write, and ends those that never could.
//!
//! A wait that lasts looks at its writer now and then. If any PE could be the writer, it looks at
//! the next one in the ring that has not finished; so each PE watches one, and all are watched.

use std::cell::Cell;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::thread;
use std::time::{Duration, Instant};

use halyard::one_sided::{AnnouncedWait, Atomic, Pause};

use crate::call::Call;
use crate::context::progress_all;
use crate::team;
use crate::transfer::Route;
use crate::world::locked;

const LOOK_EVERY: Duration = Duration::from_millis(50);

/// Who is to end a wait.
#[derive(Clone, Copy)]
pub enum Writer {
    /// This PE, before it calls `shmem_finalize`.
    Working(usize),
    /// This PE, from inside `shmem_finalize`.
    Finishing(usize),
    /// Any PE, or another thread of this one.
    Anyone,
}

/// Waits until `ready` says so: it spins, then yields, then sleeps.
#[inline]
pub fn wait(call: Call, writer: Writer, mut ready: impl FnMut() -> bool) {
    let (mut pause, mut watch) = (Pause::default(), Watch::default());
    while !ready() {
        if progress_all() {
            pause = Pause::default();
        } else if pause.once()
            && let Some(problem) = watch.look(call, writer)
            // The writer may have done its part just before it finished.
            && !ready()
        {
            call.fail(problem);
        }
    }
    fence(Acquire);
}

/// Notes that a test found nothing. Programs spin on tests, so now and then this gives way to the
/// PE that they await, and looks for a dead one.
pub fn found_nothing(call: Call) {
    const YIELD_EVERY: u32 = 1 << 7;
    const CHECK_EVERY: u32 = 1 << 16;
    thread_local! {
        static MISSES: Cell<u32> = const { Cell::new(0) };
    }
    progress_all();
    let misses = MISSES.get().wrapping_add(1);
    MISSES.set(misses);
    if misses.is_multiple_of(YIELD_EVERY) {
        thread::yield_now();
    }
    if misses.is_multiple_of(CHECK_EVERY) {
        next_working(call, &mut 0);
    }
}

#[derive(Default)]
struct Watch {
    last_look: Option<Instant>,
    /// How many of the PEs after this one are known to have finished.
    finished: usize,
    announced: Option<AnnouncedWait>,
}

impl Watch {
    /// Says why the wait is hopeless, if it is.
    #[cold]
    fn look(&mut self, call: Call, writer: Writer) -> Option<String> {
        if self.last_look.get_or_insert_with(Instant::now).elapsed() < LOOK_EVERY {
            return None;
        }
        self.last_look = None;
        self.announced.get_or_insert_with(|| {
            let world = call.world();
            let peer = match writer {
                Writer::Working(pe) | Writer::Finishing(pe) => Some(world.peers[pe]),
                Writer::Anyone => None,
            };
            world.domain.announce_wait(call.0, peer)
        });
        match writer {
            Writer::Working(pe) => has_finished(call, pe).then(|| {
                format!("PE {pe} has called shmem_finalize or exited, so this wait cannot end")
            }),
            Writer::Finishing(pe) => {
                has_finished(call, pe);
                None
            }
            Writer::Anyone => {
                let is_alone = next_working(call, &mut self.finished).is_none()
                    && !call.world().may_have_other_threads();
                is_alone.then(|| "no other PE is still working, so this wait cannot end".into())
            }
        }
    }
}

/// The next PE in the ring that has not finished, skipping and counting those that have.
fn next_working(call: Call, finished: &mut usize) -> Option<usize> {
    let world = call.world();
    let mut ring = (*finished + 1..world.size).map(|step| (world.me + step) % world.size);
    ring.find(|&pe| {
        let is_finished = has_finished(call, pe);
        *finished += usize::from(is_finished);
        !is_finished
    })
}

/// Whether `pe` is in `shmem_finalize`, with all its operations complete. Ends the job if it is dead.
fn has_finished(call: Call, pe: usize) -> bool {
    let world = call.world();
    let state = locked(&world.errands).check_peer(world.peers[pe]);
    if let Err(error) = state {
        call.fail(format_args!("PE {pe} is dead or out of reach: {error}"));
    }
    Route::to(call, pe).fetch(team::finished_flag(world), Atomic::<u64>::Load) != 0
}
