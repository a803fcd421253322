//! Counters of completed operations. Reading one makes progress.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::abi::*;
use crate::boundary::*;
use crate::members::{Member, Members};

/// Failures, then successes.
#[derive(Default)]
pub struct Counts([AtomicU64; 2]);

impl Counts {
    fn of(&self, succeeded: bool) -> &AtomicU64 {
        &self.0[usize::from(succeeded)]
    }

    fn get(&self, succeeded: bool) -> u64 {
        self.of(succeeded).load(Acquire)
    }

    pub fn add(&self, succeeded: bool, amount: u64) {
        // Release: whoever sees the count must also see what a read or receive brought.
        self.of(succeeded).fetch_add(amount, Release);
    }
}

#[repr(C)]
pub struct Counter {
    head: fid_cntr,
    pub counts: Arc<Counts>,
    pub members: Members,
}

pub extern "C" fn open(
    _: Unused,
    attributes: &fi_cntr_attr,
    out: Out<Box<Counter>>,
    context: Context,
) -> c_int {
    const CALLS: fi_ops_cntr = fi_ops_cntr {
        read: read::<true> as _,
        readerr: read::<false> as _,
        add: add::<true> as _,
        adderr: add::<false> as _,
        set: set::<true> as _,
        seterr: set::<false> as _,
        wait: wait as _,
        ..fi_ops_cntr::refusing::<FI_ENOSYS>()
    };
    status(|| {
        allow(attributes.flags, 0)?;
        let waits = [FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD].contains(&attributes.wait_obj);
        require(waits && attributes.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
        let head = fid_cntr { fid: fid::closable::<Counter>(FI_CLASS_CNTR, context), ops: &CALLS };
        hand_over(Counter { head, counts: Arc::default(), members: Members::default() }, out)
    })
}

impl Counter {
    /// Counts all that has completed.
    fn refresh(&self) {
        let earlier = self.counts.get(true);
        self.members.find(|Member { core, .. }| {
            core.poll(|state| {
                state.collect();
                (self.counts.get(true) != earlier).then_some(())
            });
            None::<()>
        });
    }

    fn update(&self, change: impl FnOnce(&Counts)) -> c_int {
        status(|| {
            self.refresh();
            change(&self.counts);
            self.members.rouse();
            Ok(())
        })
    }
}

extern "C" fn read<const SUCCEEDED: bool>(counter: &Counter) -> u64 {
    shield((), || counter.refresh());
    counter.counts.get(SUCCEEDED)
}

extern "C" fn add<const SUCCEEDED: bool>(counter: &Counter, amount: u64) -> c_int {
    counter.update(|counts| counts.add(SUCCEEDED, amount))
}

extern "C" fn set<const SUCCEEDED: bool>(counter: &Counter, value: u64) -> c_int {
    counter.update(|counts| counts.of(SUCCEEDED).store(value, Release))
}

extern "C" fn wait(counter: &Counter, threshold: u64, milliseconds: c_int) -> c_int {
    status(|| {
        let (counts, failed) = (&counter.counts, counter.counts.get(false));
        let verdict = || {
            let reached = counts.get(true) >= threshold;
            (reached || counts.get(false) != failed).then(|| require(reached, FI_EAVAIL))
        };
        let attempt = || {
            counter.refresh();
            verdict()
        };
        let ended = counter.members.wait(milliseconds, attempt, |_, _| verdict().is_some());
        ended.unwrap_or(Err(Errno(FI_ETIMEDOUT)))
    })
}
