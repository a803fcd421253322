//! Counters of completed operations. Reading one makes progress.

use std::ffi::c_int;

use crate::abi::*;
use crate::boundary::*;
use crate::domain::{self, Core, Domain};
use crate::state::State;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub done: u64,
    pub failed: u64,
}

#[repr(C)]
pub struct Counter {
    head: fid_cntr,
    pub core: Core,
    pub number: usize,
}

pub extern "C" fn open(
    domain: &Domain,
    attributes: &fi_cntr_attr,
    out: Out<Box<Counter>>,
    context: Context,
) -> c_int {
    const CALLS: fi_ops_cntr = fi_ops_cntr {
        read: read::<false> as _,
        readerr: read::<true> as _,
        add: add::<false> as _,
        adderr: add::<true> as _,
        set: set::<false> as _,
        seterr: set::<true> as _,
        wait: wait as _,
        ..fi_ops_cntr::refusing::<FI_ENOSYS>()
    };
    status(|| {
        allow(attributes.flags, 0)?;
        let waits = [FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD].contains(&attributes.wait_obj);
        require(waits && attributes.events == FI_CNTR_EVENTS_COMP, FI_ENOSYS)?;
        let mut state = domain.core.lock();
        state.counters.push(Counts::default());
        let fid = fid { fclass: FI_CLASS_CNTR, context, ops: &const { closable::<Counter>() } };
        let (head, number) = (fid_cntr { fid, ops: &CALLS }, state.counters.len() - 1);
        hand_over(Counter { head, core: domain.core.clone(), number }, out)
    })
}

impl Counter {
    /// The count of failures or of successes, with all that has completed.
    fn value<'a>(&self, state: &'a mut State, failures: bool) -> &'a mut u64 {
        state.collect();
        let counts = &mut state.counters[self.number];
        if failures { &mut counts.failed } else { &mut counts.done }
    }

    fn update(&self, failures: bool, change: impl FnOnce(u64) -> u64) -> c_int {
        status(|| {
            let mut state = self.core.lock();
            let value = self.value(&mut state, failures);
            *value = change(*value);
            Ok(())
        })
    }
}

extern "C" fn read<const FAILURES: bool>(counter: &Counter) -> u64 {
    let mut value = 0;
    shield(None, || {
        counter.core.poll(|state| {
            let earlier = state.counters[counter.number].done;
            value = *counter.value(state, FAILURES);
            // With nothing pending it is a look at a total, not a wait that should yield.
            let idle = state.pending.is_empty() && !state.one_sided.is_busy();
            (idle || state.counters[counter.number].done != earlier).then_some(())
        })
    });
    value
}

extern "C" fn add<const FAILURES: bool>(counter: &Counter, amount: u64) -> c_int {
    counter.update(FAILURES, |value| value.wrapping_add(amount))
}

extern "C" fn set<const FAILURES: bool>(counter: &Counter, value: u64) -> c_int {
    counter.update(FAILURES, |_| value)
}

extern "C" fn wait(counter: &Counter, threshold: u64, milliseconds: c_int) -> c_int {
    status(|| {
        let failed = counter.core.lock().counters[counter.number].failed;
        let look = |state: &mut State| {
            let reached = *counter.value(state, false) >= threshold;
            let ended = reached || state.counters[counter.number].failed != failed;
            ended.then(|| require(reached, FI_EAVAIL))
        };
        domain::wait(&counter.core, milliseconds, look).unwrap_or(Err(Errno(FI_ETIMEDOUT)))
    })
}
