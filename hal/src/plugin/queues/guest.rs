//! The plugin's side: a table whose functions call its [`Queues`].
//!
//! Every function here is unsafe for one reason: its instance must be one that `open` made for the
//! same type, used by one thread at a time, and its other arguments as the table describes them.

use super::{Gather, GpuTable, Job, LentGpu, QueueTable, Queues, Reply};
use crate::plugin::guest::{adopt, guarded, settle};
use crate::plugin::host::fallible;
use crate::plugin::table::Instance;
use crate::plugin::{Fault, Host};
use crate::{Payload, Span};

impl QueueTable {
    /// The table of `Q`.
    pub const fn of<Q: Queues>() -> Self {
        Self {
            version: Self::VERSION,
            size: size_of::<Self>() as u32,
            open: open::<Q>,
            close: close::<Q>,
            state: state::<Q>,
            register: register::<Q>,
            attach: attach::<Q>,
            deregister: deregister::<Q>,
            explain: explain::<Q>,
            recover: recover::<Q>,
            examine: examine::<Q>,
        }
    }
}

unsafe fn enter<Q, T>(instance: Instance, call: impl FnOnce(&mut Q) -> T) -> Option<T> {
    // SAFETY: the module's rule.
    guarded(|| call(unsafe { &mut *instance.cast() }))
}

unsafe extern "C" fn open<Q: Queues>(
    host: &Host<'_>,
    job: &Job,
    gpu: Option<&GpuTable>,
    gather: Gather,
    fault: &mut Fault,
) -> Instance {
    let all = |bytes: &[u8]| {
        let (result, parts) = Reply::collect(|reply| {
            // SAFETY: the module's rule.
            fallible(|fault| unsafe { (gather.call)(gather.context, bytes.into(), reply, fault) })
        });
        result.map(|()| parts)
    };
    // SAFETY: the module's rule.
    let make = || Q::open(&unsafe { adopt(host) }, *job, gpu.copied().map(LentGpu), &all);
    let mut instance = std::ptr::null_mut();
    settle(guarded(|| Ok(Box::into_raw(Box::new(make()?)).cast())), &mut instance, fault);
    instance
}

unsafe extern "C" fn close<Q: Queues>(instance: Instance) {
    // SAFETY: the module's rule.
    guarded(|| drop(unsafe { Box::from_raw(instance.cast::<Q>()) }));
}

unsafe extern "C" fn state<Q: Queues>(instance: Instance, words: &mut [u64; 2]) {
    // SAFETY: the module's rule.
    unsafe { enter(instance, |queues: &mut Q| *words = queues.state()) };
}

unsafe extern "C" fn register<Q: Queues>(
    instance: Instance,
    window: usize,
    memory: &Span,
    reply: Reply,
    fault: &mut Fault,
) -> bool {
    // SAFETY: the module's rule.
    let keys = unsafe { enter(instance, |queues: &mut Q| queues.register(window, *memory)) };
    settle(keys.map(|keys| keys.map(|keys| reply.give(&keys))), &mut (), fault)
}

unsafe extern "C" fn attach<Q: Queues>(
    instance: Instance,
    window: usize,
    keys: *const Payload<'_>,
    count: usize,
    fault: &mut Fault,
) -> bool {
    // SAFETY: the module's rule.
    unsafe {
        let keys = std::slice::from_raw_parts(keys, count);
        let ((), keys) =
            Reply::collect(|reply| keys.iter().for_each(|&key| (reply.take)(reply.context, key)));
        settle(enter(instance, |queues: &mut Q| queues.attach(window, &keys)), &mut (), fault)
    }
}

unsafe extern "C" fn deregister<Q: Queues>(instance: Instance, window: usize) {
    // SAFETY: the module's rule.
    unsafe { enter(instance, |queues: &mut Q| queues.deregister(window)) };
}

unsafe extern "C" fn explain<Q: Queues>(instance: Instance, code: u64, reply: Reply) {
    // SAFETY: the module's rule.
    unsafe { enter(instance, |queues: &mut Q| reply.give(queues.explain(code).as_bytes())) };
}

unsafe extern "C" fn recover<Q: Queues>(
    instance: Instance,
    is_idle: &mut bool,
    fault: &mut Fault,
) -> bool {
    // SAFETY: the module's rule.
    settle(unsafe { enter(instance, Q::recover) }, is_idle, fault)
}

unsafe extern "C" fn examine<Q: Queues>(
    host: &Host<'_>,
    gpu: Option<&GpuTable>,
    every_mode: bool,
    reply: Reply,
) {
    // SAFETY: the module's rule.
    let run = || Q::examine(&unsafe { adopt(host) }, gpu.copied().map(LentGpu), every_mode);
    for finding in guarded(run).into_iter().flatten() {
        reply.give(finding.subject.as_bytes());
        reply.give(&[finding.works.into()]);
        reply.give(finding.detail.as_bytes());
    }
}
