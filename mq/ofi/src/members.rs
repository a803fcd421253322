//! The endpoints behind a completion queue or a counter.
//!
//! Nearly always there is one, and then finding it takes no lock.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use halyard::Deadline;
use halyard::one_sided::Pause;

use crate::boundary::locked;
use crate::state::{Core, State};

#[derive(Clone)]
pub struct Member {
    pub core: Core,
    /// Which of the endpoint's `queues` feeds the completion queue.
    pub queue: usize,
}

#[derive(Default)]
pub struct Members {
    first: OnceLock<Member>,
    several: AtomicBool,
    all: Mutex<Arc<[Member]>>,
    turn: AtomicUsize,
}

impl Members {
    /// Adds `member`, and lets go of closed endpoints that have nothing left to report.
    pub fn join(&self, member: Member) {
        let mut all = locked(&self.all);
        self.several.store(self.first.set(member.clone()).is_err(), Relaxed);
        // Locking also wakes a thread that sleeps on what was the only member.
        let others = all.iter().filter(|other| !other.core.lock().is_spent());
        *all = others.cloned().chain([member]).collect();
    }

    #[inline(always)]
    pub fn sole(&self) -> Option<&Member> {
        self.first.get().filter(|_| !self.several.load(Relaxed))
    }

    /// Offers members to `visit` until it finds something. Each call starts with another, so that a
    /// busy endpoint starves none.
    pub fn find<R>(&self, mut visit: impl FnMut(&Member) -> Option<R>) -> Option<R> {
        if let Some(member) = self.sole() {
            return visit(member);
        }
        let all = locked(&self.all).clone();
        let (earlier, later) =
            all.split_at(self.turn.fetch_add(1, Relaxed).checked_rem(all.len())?);
        later.iter().chain(earlier).find_map(visit)
    }

    /// Has the threads in [`Members::wait`] look again.
    pub fn rouse(&self) {
        drop(self.sole().map(|member| member.core.lock()));
    }

    /// Repeats `attempt`, which makes progress, until it finds something, or for `milliseconds`
    /// unless that is negative. In between it sleeps until an attempt is `promising`.
    pub fn wait<R>(
        &self,
        milliseconds: c_int,
        mut attempt: impl FnMut() -> Option<R>,
        promising: impl Fn(&State, usize) -> bool,
    ) -> Option<R> {
        let limit = u64::try_from(milliseconds).ok().map(Duration::from_millis);
        let (until, mut pause) = (limit.map(|limit| Instant::now() + limit), Pause::default());
        loop {
            let found = attempt();
            if found.is_some() || until.is_some_and(|until| Instant::now() >= until) {
                return found;
            }
            let sleep = |Member { core, queue }: &Member| {
                core.wait(until.map_or(Deadline::NEVER, Deadline::from), |state| {
                    state.collect();
                    // Neither a one-sided operation nor another endpoint wakes this engine.
                    let must_poll = state.one_sided.is_busy() || self.sole().is_none();
                    let ready = promising(state, *queue);
                    (ready || must_poll).then_some(ready)
                })
            };
            if self.sole().and_then(sleep) != Some(true) {
                pause.once();
            }
        }
    }
}
