//! Fabrics, which hold nothing, and domains, which hold an engine.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use halyard::one_sided::Pause;
use halyard::raw::Shared;
use halyard::{Deadline, Endpoint};

use crate::abi::*;
use crate::boundary::{Errno, Out, array, closable, hand_over, require, status};
use crate::state::State;
use crate::{address_vector, atomic, counter, endpoint, memory, queue};

/// A domain's state. Each object of the domain keeps it alive, so they may close in any order.
pub type Core = Arc<Shared<State>>;

#[repr(C)]
pub struct Domain {
    head: fid_domain,
    pub core: Core,
    /// The version of libfabric's interface that the program asked for.
    pub api: u32,
    pub registration_mode: c_int,
}

pub extern "C" fn open_fabric(_: Unused, out: Out<Box<fid_fabric>>, context: Context) -> c_int {
    const CALLS: fi_ops_fabric = fi_ops_fabric {
        domain: open as _,
        trywait: try_wait as _,
        ..fi_ops_fabric::refusing::<FI_ENOSYS>()
    };
    let fid = fid { fclass: FI_CLASS_FABRIC, context, ops: &const { closable::<fid_fabric>() } };
    status(|| hand_over(fid_fabric { fid, ops: &CALLS, api_version: 0 }, out))
}

extern "C" fn open(
    fabric: &fid_fabric,
    info: &fi_info,
    out: Out<Box<Domain>>,
    context: Context,
) -> c_int {
    const CALLS: fi_ops_domain = fi_ops_domain {
        av_open: address_vector::open as _,
        cq_open: queue::open as _,
        endpoint: endpoint::open as _,
        cntr_open: counter::open as _,
        query_atomic: atomic::query as _,
        ..fi_ops_domain::refusing::<FI_ENOSYS>()
    };
    status(|| {
        let attributes = info.domain_attr.ok_or(Errno(FI_EINVAL))?;
        let state = State::new(Endpoint::builder().open_engine()?);
        let core = Arc::new(match attributes.threading {
            // SAFETY: at this level the program serializes all calls on the domain's objects.
            FI_THREAD_DOMAIN => unsafe { Shared::serialized(state) },
            _ => Shared::concurrent(state),
        });
        let fid = fid { fclass: FI_CLASS_DOMAIN, context, ops: &const { closable::<Domain>() } };
        let head = fid_domain { fid, ops: &CALLS, mr: &memory::CALLS };
        let (api, registration_mode) = (fabric.api_version, attributes.mr_mode);
        hand_over(Domain { head, core, api, registration_mode }, out)
    })
}

unsafe extern "C" fn try_wait(_: Unused, objects: *const *const fid, count: c_int) -> c_int {
    // SAFETY: these are `count` open objects, and the class tells a queue.
    status(|| unsafe {
        array(objects, count.max(0) as usize).iter().try_for_each(|&object| {
            require((*object).fclass == FI_CLASS_CQ, FI_EINVAL)?;
            require((*object.cast::<queue::Queue>()).arm(), FI_EAGAIN)
        })
    })
}

/// Waits until `look` finds something, or for `milliseconds` unless that is negative.
pub fn wait<R>(
    core: &Core,
    milliseconds: c_int,
    mut look: impl FnMut(&mut State) -> Option<R>,
) -> Option<R> {
    let until =
        u64::try_from(milliseconds).ok().map(|it| Instant::now() + Duration::from_millis(it));
    let mut pause = Pause::default();
    loop {
        // The end of a one-sided operation does not wake the engine, so those are polled for.
        let found = core.wait(until.map_or(Deadline::NEVER, Deadline::from), |state| {
            let found = look(state);
            (found.is_some() || state.one_sided.is_busy()).then_some(found)
        })?;
        if found.is_some() || until.is_some_and(|until| Instant::now() >= until) {
            return found;
        }
        pause.once();
    }
}
