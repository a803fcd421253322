//! The policies for the one lock that stands outside an engine.
//!
//! Each is a [`lock_api::RawMutex`]. [`AnyLock`] picks among them at run time.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::{hint, ptr, thread};

use lock_api::GuardNoSend;
pub use lock_api::{Mutex, MutexGuard, RawMutex};

use crate::cpu::this_thread;

/// Spins before a waiter gives up its core, in case the holder has none.
const SPINS: u32 = 128;

/// No lock: a flag that catches re-entry. It is not `Sync`, so one thread at a time has it.
#[derive(Debug, Default)]
pub struct NoLock(Cell<bool>);

// SAFETY: the type is not `Sync`, and the flag refuses a second guard on the same thread.
unsafe impl RawMutex for NoLock {
    const INIT: Self = Self(Cell::new(false));
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        assert!(self.try_lock(), "an endpoint with no lock was entered twice");
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.0.replace(true)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.0.set(false);
    }
}

/// A lock whose waiters spin, then yield. Unlocking is a plain store.
#[derive(Debug, Default)]
pub struct SpinLock(AtomicBool);

// SAFETY: the swap admits one holder, and acquire pairs with the unlocking release.
unsafe impl RawMutex for SpinLock {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        while !self.try_lock() {
            if !spin_until(|| !self.0.load(Relaxed)) {
                thread::yield_now();
            }
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.0.swap(true, Acquire)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.0.store(false, Release);
    }
}

fn spin_until(ready: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        hint::spin_loop();
        ready()
    })
}

/// A lock whose waiters sleep in the kernel.
#[derive(Debug, Default)]
pub struct SleepLock(AtomicU32);

impl SleepLock {
    const FREE: u32 = 0;
    const HELD: u32 = 1;
    const CONTENDED: u32 = 2;

    #[cold]
    fn wait(&self) {
        if spin_until(|| self.0.load(Relaxed) == Self::FREE && self.try_lock()) {
            return;
        }
        while self.0.swap(Self::CONTENDED, Acquire) != Self::FREE {
            self.futex(libc::FUTEX_WAIT, Self::CONTENDED);
        }
    }

    #[cold]
    fn futex(&self, operation: libc::c_int, value: u32) {
        let (operation, forever) = (operation | libc::FUTEX_PRIVATE_FLAG, ptr::null::<u8>());
        // SAFETY: the word outlives the call.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), operation, value, forever) };
    }
}

// SAFETY: only a change from `FREE` takes the lock, and acquire pairs with the unlocking release.
unsafe impl RawMutex for SleepLock {
    const INIT: Self = Self(AtomicU32::new(Self::FREE));
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.compare_exchange(Self::FREE, Self::HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.swap(Self::FREE, Release) == Self::CONTENDED {
            self.futex(libc::FUTEX_WAKE, 1);
        }
    }
}

/// A [`SleepLock`] that panics where its holder locks it again or another thread unlocks it.
#[derive(Debug, Default)]
pub struct DebugLock {
    lock: SleepLock,
    owner: AtomicUsize,
}

// SAFETY: the inner lock excludes; the owner is only checked.
unsafe impl RawMutex for DebugLock {
    const INIT: Self = Self { lock: SleepLock::INIT, owner: AtomicUsize::new(0) };
    type GuardMarker = GuardNoSend;

    fn lock(&self) {
        let again = self.owner.load(Relaxed) == this_thread();
        assert!(!again, "a thread locked an endpoint that it already holds");
        self.lock.lock();
        self.owner.store(this_thread(), Relaxed);
    }

    fn try_lock(&self) -> bool {
        let taken = self.lock.try_lock();
        if taken {
            self.owner.store(this_thread(), Relaxed);
        }
        taken
    }

    unsafe fn unlock(&self) {
        let owner = self.owner.load(Relaxed) == this_thread();
        assert!(owner, "a thread unlocked an endpoint that it does not hold");
        self.owner.store(0, Relaxed);
        // SAFETY: this thread holds it, as just checked.
        unsafe { self.lock.unlock() }
    }
}

/// A policy chosen at run time.
#[derive(Debug)]
pub struct AnyLock(Policy);

#[derive(Debug)]
enum Policy {
    None(NoLock),
    Spin(SpinLock),
    Sleep(SleepLock),
    Debug(DebugLock),
}

// SAFETY: only `NoLock` is not `Sync`, and `AnyLock::none`'s caller serialises its use.
unsafe impl Sync for AnyLock {}

impl AnyLock {
    /// A [`NoLock`].
    ///
    /// # Safety
    /// Threads use it one at a time, and synchronise with each other between uses.
    pub const unsafe fn none() -> Self {
        Self(Policy::None(NoLock::INIT))
    }

    /// A [`SpinLock`].
    pub const fn spin() -> Self {
        Self(Policy::Spin(SpinLock::INIT))
    }

    /// A [`SleepLock`].
    pub const fn mutex() -> Self {
        Self(Policy::Sleep(SleepLock::INIT))
    }

    /// A [`DebugLock`].
    pub const fn debug() -> Self {
        Self(Policy::Debug(DebugLock::INIT))
    }

    /// Whether it is a [`NoLock`].
    #[inline]
    pub fn is_none(&self) -> bool {
        matches!(self.0, Policy::None(_))
    }
}

/// Only "none" is inlined: that is the policy of programs that count nanoseconds.
macro_rules! with_policy {
    ($any:expr, $lock:ident => $call:expr) => {
        match &$any.0 {
            Policy::None($lock) => $call,
            policy => out_of_line(move || match policy {
                Policy::None($lock) => $call,
                Policy::Spin($lock) => $call,
                Policy::Sleep($lock) => $call,
                Policy::Debug($lock) => $call,
            }),
        }
    };
}

#[inline(never)]
fn out_of_line<R>(call: impl FnOnce() -> R) -> R {
    call()
}

// SAFETY: each method forwards to one lock, which never changes.
unsafe impl RawMutex for AnyLock {
    #[allow(clippy::declare_interior_mutable_const, reason = "the trait asks for it")]
    const INIT: Self = Self::mutex();
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        with_policy!(self, lock => lock.lock())
    }

    #[inline]
    fn try_lock(&self) -> bool {
        with_policy!(self, lock => lock.try_lock())
    }

    #[inline]
    unsafe fn unlock(&self) {
        // SAFETY: the caller holds the lock.
        with_policy!(self, lock => unsafe { lock.unlock() })
    }
}
