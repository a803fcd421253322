//! Distributed locks, granted in order of arrival, where each waiter polls its own memory.
//!
//! A lock is a queue in the manner of Mellor-Crummey and Scott. Its `long` holds two words. At the
//! lock's home PE, the first names the last PE in the queue. At every PE, the second is that PE's
//! own entry. A PE is named by its number plus one, so that an idle lock is all zero.

use std::ffi::c_int;

use halyard::one_sided::Atomic;

use crate::call::Call;
use crate::condition::Watched;
use crate::context::{self, ContextHandle};
use crate::segment::Place;
use crate::transfer::Route;
use crate::watch::{Writer, found_nothing, wait};

/// A thread of this PE holds the lock or is queued for it. Its other threads wait outside.
const CLAIMED: u32 = 1 << 31;
/// The PE before this one has handed the lock over.
const GRANTED: u32 = 1 << 30;
/// The name of the PE after this one.
const SUCCESSOR: u32 = GRANTED - 1;

/// One call's view of a lock.
pub struct Lock {
    call: Call,
    tail: Place,
    entry: Place,
    home: Route,
    me: Route,
}

impl Lock {
    /// The lock at the argument `lock`.
    pub fn at(call: Call, address: *mut i64) -> Self {
        let (world, tail) = (call.world(), Place::of_words(call, "lock", address, 1));
        // Homes are spread, so that the locks of an array do not all load one PE.
        let home = Route::to(call, tail.offset / size_of::<i64>() % world.size);
        Self { call, tail, entry: tail.plus(size_of::<u32>()), home, me: Route::to(call, world.me) }
    }

    fn my_name(&self) -> u32 {
        self.me.pe as u32 + 1
    }

    fn named(&self, name: u32) -> Route {
        if name as usize > self.call.world().size {
            self.call.fail("lock was not zero at every PE before its first use");
        }
        Route::to(self.call, name as usize - 1)
    }

    fn my_entry(&self) -> u32 {
        // SAFETY: the lock is symmetric and aligned.
        unsafe { u32::load(self.entry.local().cast()) }
    }

    fn claim(&self) -> bool {
        self.my_entry() & CLAIMED == 0
            && self.me.fetch(self.entry, Atomic::Or(CLAIMED)) & CLAIMED == 0
    }

    fn unclaim(&self) {
        self.me.fetch(self.entry, Atomic::Swap(0u32));
    }

    /// `shmem_set_lock`.
    pub fn set(self) {
        while !self.claim() {
            if !self.call.world().may_have_other_threads() && self.my_entry() & CLAIMED != 0 {
                self.call
                    .fail("this PE already holds lock, or it was not zero before its first use");
            }
            wait(self.call, Writer::Anyone, || self.my_entry() & CLAIMED == 0);
        }
        if let last @ 1.. = self.home.fetch(self.tail, Atomic::Swap(self.my_name())) {
            let predecessor = self.named(last);
            predecessor.update(self.entry, Atomic::Or(self.my_name()));
            wait(self.call, Writer::Working(predecessor.pe), || self.my_entry() & GRANTED != 0);
        }
    }

    /// `shmem_test_lock`: 0 if it took the lock.
    pub fn test(self) -> c_int {
        if self.claim() {
            let take = Atomic::CompareSwap { expected: 0, new: self.my_name() };
            if self.home.fetch(self.tail, take) == 0 {
                return 0;
            }
            self.unclaim();
        }
        found_nothing(self.call);
        1
    }

    /// `shmem_clear_lock`.
    pub fn clear(self) {
        if self.my_entry() & CLAIMED == 0 {
            self.call.fail("this PE does not hold lock");
        }
        context::quiet(self.call, ContextHandle::DEFAULT);
        let leave = Atomic::CompareSwap { expected: self.my_name(), new: 0 };
        if self.my_entry() & SUCCESSOR == 0 && self.home.fetch(self.tail, leave) == self.my_name() {
            return self.unclaim();
        }
        // A successor has joined the queue, but may not have said so yet.
        wait(self.call, Writer::Anyone, || self.my_entry() & SUCCESSOR != 0);
        let successor = self.named(self.my_entry() & SUCCESSOR);
        self.unclaim();
        successor.update(self.entry, Atomic::Or(GRANTED));
    }
}
