//! Fabrics, which hold nothing, and domains, which hold registered memory.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use crate::abi::*;
use crate::boundary::{Errno, Out, array, hand_over, require, status};
use crate::memory::Registry;
use crate::{address_vector, atomic, counter, endpoint, event_queue, memory, queue};

#[repr(C)]
pub struct Domain {
    head: fid_domain,
    /// Shared with the domain's other objects, so they may close in any order.
    pub registry: Arc<Mutex<Registry>>,
    /// The version of libfabric's interface that the program asked for.
    pub api: u32,
    pub registration_mode: c_int,
    /// Whether the program has asked for `FI_HMEM`, and so states the kind of what it registers.
    pub states_kinds: bool,
    /// Whether the program makes its calls on the domain's objects one at a time.
    pub serialized: bool,
}

pub extern "C" fn open_fabric(_: Unused, out: Out<Box<fid_fabric>>, context: Context) -> c_int {
    const CALLS: fi_ops_fabric = fi_ops_fabric {
        domain: open as _,
        eq_open: event_queue::open as _,
        trywait: try_wait as _,
        ..fi_ops_fabric::refusing::<FI_ENOSYS>()
    };
    let fid = fid::closable::<fid_fabric>(FI_CLASS_FABRIC, context);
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
        let fid = fid::closable::<Domain>(FI_CLASS_DOMAIN, context);
        let domain = Domain {
            head: fid_domain { fid, ops: &CALLS, mr: &memory::CALLS },
            registry: Arc::default(),
            api: fabric.api_version,
            registration_mode: attributes.mr_mode,
            states_kinds: info.caps & FI_HMEM != 0,
            serialized: attributes.threading == FI_THREAD_DOMAIN,
        };
        hand_over(domain, out)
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
