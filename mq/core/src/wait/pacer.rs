//! Decides between polling again, yielding and sleeping.
//!
//! No setting says whether ranks outnumber cores. An idle poller yields now and then, and asks the
//! kernel whether that let another task run. If so, it yields at every idle poll until that ends.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};

/// Idle polls between yields on a core that nobody else wants: some tens of microseconds.
const POLLS_ALONE: u32 = 1024;
/// Yields on a crowded core between two checks that it still is.
const YIELDS_PER_CHECK: u32 = 16;
/// A yield this long went to a task that does not yield back.
const TIME_SLICE: Duration = Duration::from_micros(700);
/// Waits that then sleep at once, since the kernel lets a woken task pass such a one.
const WAITS_WITHOUT_YIELDING: u32 = 64;

static CROWDED: AtomicBool = AtomicBool::new(false);
static PROMPT_SLEEPS: AtomicU32 = AtomicU32::new(0);

/// What a poller should do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pace {
    /// Poll again.
    Poll,
    /// Poll again. Some time has passed, so this is the moment to look at a deadline.
    Yielded,
    /// It has been idle for long enough to sleep.
    Sleep,
}

/// Paces one polling loop. Call it with no lock held.
#[derive(Debug)]
pub struct Pacer {
    idle_polls: u32,
    spin_time: Duration,
    sleep_at: Option<Instant>,
}

impl Pacer {
    /// A pacer that advises sleep after `spin_time` with nothing to do.
    #[inline]
    pub const fn new(spin_time: Duration) -> Self {
        Self { idle_polls: 0, spin_time, sleep_at: None }
    }

    /// Whether other tasks want the core, so that each idle poll yields it.
    #[inline]
    pub fn is_crowded() -> bool {
        CROWDED.load(Relaxed)
    }

    /// Notes a poll that found work.
    #[inline(always)]
    pub fn busy(&mut self) {
        (self.idle_polls, self.sleep_at) = (0, None);
    }

    /// Notes a poll that found none, and yields if that is due.
    #[inline(always)]
    pub fn idle(&mut self) -> Pace {
        if yield_is_due(&mut self.idle_polls) { self.rest() } else { Pace::Poll }
    }

    #[cold]
    fn rest(&mut self) -> Pace {
        let now = Instant::now();
        let sleep_at = *self.sleep_at.get_or_insert_with(|| {
            let prompt = PROMPT_SLEEPS.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            if prompt.is_ok() { now } else { now + self.spin_time }
        });
        if now >= sleep_at {
            // Having slept once, go on sleeping until there is work.
            self.idle_polls = POLLS_ALONE - 1;
            return Pace::Sleep;
        }
        if give_way() && now.elapsed() > TIME_SLICE {
            PROMPT_SLEEPS.store(WAITS_WITHOUT_YIELDING, Relaxed);
        }
        Pace::Yielded
    }
}

/// Counts an idle poll, and says whether to [`give_way`].
#[inline(always)]
pub(super) fn yield_is_due(idle_polls: &mut u32) -> bool {
    // Leaving a tight loop of loads costs a pipeline flush, which this avoids.
    std::hint::spin_loop();
    *idle_polls = idle_polls.wrapping_add(1);
    idle_polls.is_multiple_of(POLLS_ALONE) || CROWDED.load(Relaxed)
}

/// Yields, and says whether the core is crowded.
#[cold]
pub(super) fn give_way() -> bool {
    thread_local!(static YIELDS: Cell<u32> = const { Cell::new(0) });
    let switches =
        || getrusage(UsageWho::RUSAGE_THREAD).map(|usage| usage.involuntary_context_switches());
    let yields = YIELDS.replace(YIELDS.get().wrapping_add(1));
    if CROWDED.load(Relaxed) && !yields.is_multiple_of(YIELDS_PER_CHECK) {
        std::thread::yield_now();
        return true;
    }
    // A yield may return at once although others wait, so count the switches since the last check.
    thread_local!(static SWITCHES: Cell<libc::c_long> = const { Cell::new(0) });
    std::thread::yield_now();
    let now = switches().unwrap_or(0);
    let crowded = SWITCHES.replace(now) != now;
    CROWDED.store(crowded, Relaxed);
    crowded
}
