//! An endpoint's lock, which costs its opener no atomic operation until another thread takes it.
//!
//! PSM2 has no thread levels, and its clients count on the real library's lock. But an atomic
//! operation after each send would wait for that send's cache lines, which bounds the message rate.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use halyard_config::LockPolicy;
use halyard_hal::cpu::{accept_heavy_barriers, heavy_barrier, light_barrier, this_thread};
use halyard_hal::lock::AnyLock;
use lock_api::{GuardNoSend, RawMutex};

const NOBODY: usize = 0;

pub struct BiasedLock {
    /// The thread that may enter without `common`. It only ever changes to [`NOBODY`].
    favourite: AtomicUsize,
    /// Whether that thread is inside, or about to learn that it may not enter.
    entered: AtomicBool,
    common: AnyLock,
    /// Whether the holder came by `common`.
    holds_common: AtomicBool,
}

impl BiasedLock {
    /// A lock that favours this thread, unless the policy names a kind of lock.
    pub fn new(policy: LockPolicy) -> Self {
        let common = match policy {
            LockPolicy::Spin => AnyLock::spin(),
            LockPolicy::Debug => AnyLock::debug(),
            _ => AnyLock::mutex(),
        };
        let biased = matches!(policy, LockPolicy::Auto | LockPolicy::None);
        let favourite = if biased && accept_heavy_barriers() { this_thread() } else { NOBODY };
        Self { favourite: favourite.into(), common, ..Self::INIT }
    }

    #[inline(always)]
    fn enter_as_favourite(&self) -> bool {
        let thread = this_thread();
        if self.favourite.load(Relaxed) != thread {
            return false;
        }
        self.entered.store(true, Relaxed);
        // With the heavy barrier below: either we see the favour gone, or its taker sees us inside.
        light_barrier();
        let favoured = self.favourite.load(Acquire) == thread;
        if !favoured {
            self.entered.store(false, Release);
        }
        favoured
    }

    #[cold]
    fn enter_in_turn(&self) {
        self.common.lock();
        if self.favourite.load(Relaxed) != NOBODY {
            self.favourite.store(NOBODY, Relaxed);
            if !heavy_barrier() {
                // A filter has come to refuse it. No processor holds a store back for this long.
                thread::sleep(Duration::from_millis(100));
            }
            while self.entered.load(Acquire) {
                thread::yield_now();
            }
        }
        self.holds_common.store(true, Relaxed);
    }

    /// # Safety
    /// The caller holds `common`.
    #[cold]
    unsafe fn leave_in_turn(&self) {
        self.holds_common.store(false, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.common.unlock() }
    }
}

// SAFETY: `common` admits one thread, and the first that it admits waits for the favourite to leave
// for good.
unsafe impl RawMutex for BiasedLock {
    const INIT: Self = Self {
        favourite: AtomicUsize::new(NOBODY),
        entered: AtomicBool::new(false),
        common: AnyLock::mutex(),
        holds_common: AtomicBool::new(false),
    };
    type GuardMarker = GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.enter_as_favourite() {
            self.enter_in_turn();
        }
    }

    /// It may fail although the lock is free, as the trait allows.
    fn try_lock(&self) -> bool {
        !self.entered.load(Relaxed) && self.enter_as_favourite()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        if self.holds_common.load(Relaxed) {
            // SAFETY: the caller holds it, as the flag shows.
            unsafe { self.leave_in_turn() }
        } else {
            self.entered.store(false, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn no_update_is_lost_while_the_favour_is_taken_away() {
        for _ in 0..200 {
            let total = lock_api::Mutex::from_raw(BiasedLock::new(LockPolicy::Auto), 0);
            let add = || {
                let mut total = total.lock();
                *total = black_box(*total) + 1;
            };
            let mut own = 0;
            thread::scope(|scope| {
                let others = [(); 2].map(|()| scope.spawn(|| (0..1000).for_each(|_| add())));
                while own < 200_000 && !others.iter().all(|other| other.is_finished()) {
                    add();
                    own += 1;
                }
            });
            assert_eq!(*total.lock(), own + 2000);
        }
    }
}
