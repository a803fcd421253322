//! The lock policies.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use halyard_hal::lock::{AnyLock, DebugLock, Mutex, NoLock, RawMutex};
use halyard_tests::in_time;

#[test]
fn every_real_lock_excludes() {
    in_time(|| {
        for lock in [AnyLock::spin(), AnyLock::mutex(), AnyLock::debug()] {
            let count = Mutex::from_raw(lock, 0);
            let add = || (0..50_000).for_each(|_| *count.lock() += 1);
            thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(add)));
            assert_eq!(count.into_inner(), 200_000);
        }
    });
}

#[test]
fn entering_twice_panics_under_no_lock_and_the_debug_lock() {
    fn enters_twice<L: RawMutex>() -> bool {
        let mutex = Mutex::<L, ()>::new(());
        catch_unwind(AssertUnwindSafe(|| drop((mutex.lock(), mutex.lock())))).is_ok()
    }
    in_time(|| assert!(!enters_twice::<NoLock>() && !enters_twice::<DebugLock>()));
}

#[test]
fn debug_lock_refuses_an_unlock_by_another_thread() {
    let lock = DebugLock::INIT;
    lock.lock();
    // SAFETY: the lock is held, and the check under test stops this before it has any effect.
    assert!(thread::scope(|scope| scope.spawn(|| unsafe { lock.unlock() }).join()).is_err());
    assert!(!lock.try_lock());
}
