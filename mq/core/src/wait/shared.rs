//! An engine behind its one lock, with waits that hold the lock only while they poll.
//!
//! Of the threads that sleep at once, one watches the engine's descriptor and the rest wait for
//! it. Any other use of the engine wakes the watcher, and the watcher wakes the rest.

use std::ops::DerefMut;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Condvar, PoisonError};
use std::time::{Duration, Instant};

use halyard_config::LockPolicy;
use halyard_hal::MatchedQueue;
use halyard_hal::lock::{AnyLock, Mutex, MutexGuard, RawMutex};

use super::pacer::{give_way, yield_is_due};
use super::{Deadline, Sleeper, Wait};
use crate::engine::Engine;

/// A `T` that holds an [`Engine`], and whatever else a face keeps under the same lock.
pub struct Shared<T = Engine, L: RawMutex = AnyLock> {
    guarded: Mutex<L, Guarded<T>>,
    spin_time: Duration,
    sleeper: Arc<Sleeper>,
    /// How often a watcher has woken.
    wakings: std::sync::Mutex<u64>,
    woken: Condvar,
}

struct Guarded<T> {
    watcher: Watcher,
    idle_polls: u32,
    value: T,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Watcher {
    None,
    Asleep,
    Nudged,
}

impl<T: AsMut<Engine>> Shared<T> {
    /// For use by any number of threads at once, under the lock that `HALYARD_LOCK` names. "None"
    /// cannot be honoured here, and means a mutex.
    pub fn concurrent(mut value: T) -> Self {
        let lock = match value.as_mut().settings().lock {
            LockPolicy::Spin => AnyLock::spin(),
            LockPolicy::Debug => AnyLock::debug(),
            _ => AnyLock::mutex(),
        };
        Self::with_lock(lock, value)
    }

    /// For use by one thread at a time: with no lock, unless `HALYARD_LOCK` names one.
    ///
    /// # Safety
    /// Threads use it one at a time, and synchronise with each other between uses.
    pub unsafe fn serialized(mut value: T) -> Self {
        if !matches!(value.as_mut().settings().lock, LockPolicy::Auto | LockPolicy::None) {
            return Self::concurrent(value);
        }
        // SAFETY: the caller's promise.
        Self::with_lock(unsafe { AnyLock::none() }, value)
    }

    /// The value, if it takes no lock. Then no waiter can be asleep either.
    ///
    /// # Safety
    /// Nothing else uses the value while the reference lives.
    #[doc(hidden)]
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller's promise stands in for the lock")]
    pub unsafe fn unlocked(&self) -> Option<&mut T> {
        // SAFETY: the caller's promise.
        (!self.takes_a_lock()).then(|| unsafe { &mut (*self.guarded.data_ptr()).value })
    }

    /// Whether threads may use it at once.
    #[inline(always)]
    pub(crate) fn takes_a_lock(&self) -> bool {
        // SAFETY: the lock is only looked at.
        !unsafe { self.guarded.raw() }.is_none()
    }
}

impl<T: AsMut<Engine>, L: RawMutex> Shared<T, L> {
    /// Puts `value` behind `lock`.
    pub fn with_lock(lock: L, mut value: T) -> Self {
        let engine = value.as_mut();
        Self {
            spin_time: engine.settings().spin_time,
            sleeper: Arc::clone(engine.sleeper()),
            guarded: Mutex::from_raw(
                lock,
                Guarded { watcher: Watcher::None, idle_polls: 0, value },
            ),
            wakings: std::sync::Mutex::new(0),
            woken: Condvar::new(),
        }
    }

    /// Takes the value back.
    pub fn into_inner(self) -> T {
        self.guarded.into_inner().value
    }

    /// Locks, and has any sleeping waiters look again afterwards.
    #[inline(always)]
    pub fn lock(&self) -> impl DerefMut<Target = T> {
        let mut guard = self.guarded.lock();
        self.rouse(&mut guard);
        MutexGuard::map(guard, |guarded| &mut guarded.value)
    }

    /// Makes progress once, then calls `look`, for a caller that spins by itself. If neither finds
    /// anything and other tasks want the core, it yields after unlocking.
    #[inline(always)]
    pub fn poll<R>(&self, look: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        let mut guard = self.guarded.lock();
        let (busy, found) = self.advance(&mut guard, look);
        if busy || found.is_some() {
            guard.idle_polls = 0;
        } else if yield_is_due(&mut guard.idle_polls) {
            drop(guard);
            give_way();
        }
        found
    }

    /// Makes progress until `look` finds something, or returns `None` at the deadline.
    #[inline(always)]
    pub fn wait<R>(
        &self,
        deadline: impl Into<Deadline>,
        look: impl FnMut(&mut T) -> Option<R>,
    ) -> Option<R> {
        self.wait_on(&mut deadline.into(), look)
    }

    /// The descriptor of [`Engine::descriptor`].
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.sleeper.descriptor()
    }

    /// [`Shared::wait`], for a deadline that several waits count against.
    #[inline(always)]
    pub(crate) fn wait_on<R>(
        &self,
        deadline: &mut Deadline,
        mut look: impl FnMut(&mut T) -> Option<R>,
    ) -> Option<R> {
        let mut wait = Wait::new(self.spin_time, deadline);
        loop {
            let (busy, mut found) = self.advance(&mut self.guarded.lock(), &mut look);
            if found.is_some()
                || !wait.pause(busy, |until| found = self.sleep(until, &mut look))
                || found.is_some()
            {
                return found;
            }
        }
    }

    #[inline(always)]
    fn advance<R>(
        &self,
        guarded: &mut Guarded<T>,
        look: impl FnOnce(&mut T) -> Option<R>,
    ) -> (bool, Option<R>) {
        let busy = guarded.value.as_mut().progress();
        let found = look(&mut guarded.value);
        if busy || found.is_some() {
            self.rouse(guarded);
        }
        (busy, found)
    }

    #[inline(always)]
    fn rouse(&self, guarded: &mut Guarded<T>) {
        if guarded.watcher == Watcher::Asleep {
            guarded.watcher = Watcher::Nudged;
            self.sleeper.nudge();
        }
    }

    /// Sleeps, unless `look` now finds what another thread brought in since our last poll.
    #[cold]
    fn sleep<R>(
        &self,
        until: Option<Instant>,
        look: impl FnOnce(&mut T) -> Option<R>,
    ) -> Option<R> {
        let wakings = || self.wakings.lock().unwrap_or_else(PoisonError::into_inner);
        let mut guard = self.guarded.lock();
        if let Some(found) = look(&mut guard.value) {
            return Some(found);
        }
        if guard.watcher != Watcher::None {
            guard.value.as_mut().remind_watcher();
            // Taken before unlocking, so that the watcher cannot wake in between unnoticed.
            let count = wakings();
            drop(guard);
            let seen = *count;
            let left = until
                .map_or(Duration::MAX, |until| until.saturating_duration_since(Instant::now()));
            drop(self.woken.wait_timeout_while(count, left, |count| *count == seen));
        } else if guard.value.as_mut().arm() {
            guard.watcher = Watcher::Asleep;
            drop(guard);
            self.sleeper.sleep(until);
            guard = self.guarded.lock();
            if std::mem::replace(&mut guard.watcher, Watcher::None) == Watcher::Nudged {
                self.sleeper.take_nudge();
            }
            drop(guard);
            *wakings() += 1;
            self.woken.notify_all();
        }
        None
    }
}
