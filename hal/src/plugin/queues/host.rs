//! The host's side: calls through a plugin's table.
//!
//! Each is safe for one reason: the table was checked, the instance is the one that it made, and
//! the lack of `Sync` keeps other threads out.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use halyard_config::Settings;

use super::{AllGather, Finding, Gather, Gpu, GpuTable, Job, QueueTable, Reply};
use crate::plugin::guest::settle;
use crate::plugin::host::{checked, fallible};
use crate::plugin::table::Instance;
use crate::plugin::{Fault, Host};
use crate::{Payload, Result, Span};

/// An instance of a plugin's [`Queues`](super::Queues), whose methods these are.
pub struct ExportedQueues {
    table: &'static QueueTable,
    instance: Instance,
    _gpu: Box<dyn Send>,
}

// SAFETY: `Queues` is `Send`.
unsafe impl Send for ExportedQueues {}

unsafe extern "C" fn gather(
    all: *const c_void,
    ours: Payload<'_>,
    reply: Reply,
    fault: &mut Fault,
) -> bool {
    let run = || {
        let mut bytes = Vec::new();
        ours.append_to(&mut bytes);
        // SAFETY: it is the argument of the `open` that is under way.
        let parts = unsafe { (*all.cast::<AllGather>())(&bytes) }?;
        parts.iter().for_each(|part| reply.give(part));
        Ok(())
    };
    settle(catch_unwind(AssertUnwindSafe(run)).ok(), &mut (), fault)
}

impl ExportedQueues {
    /// Refuses a table of another version, as [`ExportedQueues::open`] does before it gathers.
    ///
    /// # Safety
    /// As for [`ExportedQueues::open`].
    #[doc(hidden)]
    pub unsafe fn check(table: *const QueueTable) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { checked(table, QueueTable::VERSION) }.map(drop)
    }

    /// Makes and connects this rank's queues.
    ///
    /// # Safety
    /// `table` is a plugin's [`QueueTable::SYMBOL`], in a library that is never unloaded.
    pub unsafe fn open(
        table: *const QueueTable,
        settings: &Settings,
        job: Job,
        gpu: Option<impl Gpu + Send + 'static>,
        all: AllGather,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (table, gpu) = (unsafe { checked(table, QueueTable::VERSION) }?, Box::new(gpu));
        let lent = gpu.as_ref().as_ref().map(GpuTable::of);
        let gather = Gather { context: (&raw const all).cast(), call: gather };
        let mut instance = std::ptr::null_mut();
        fallible(|fault| {
            // SAFETY: the module's rule.
            let open =
                |host: &Host| unsafe { (table.open)(host, &job, lent.as_ref(), gather, fault) };
            instance = Host::lend(settings, open);
            !instance.is_null()
        })?;
        Ok(Self { table, instance, _gpu: gpu })
    }

    /// Tries the mode that the settings choose, or with `every_mode` each that there is.
    ///
    /// # Safety
    /// As for [`ExportedQueues::open`].
    pub unsafe fn examine(
        table: *const QueueTable,
        settings: &Settings,
        gpu: Option<impl Gpu>,
        every_mode: bool,
    ) -> Result<Vec<Finding>> {
        // SAFETY: the caller's promise.
        let table = unsafe { checked(table, QueueTable::VERSION) }?;
        let lent = gpu.as_ref().map(GpuTable::of);
        let ((), strings) = Reply::collect(|reply| {
            // SAFETY: the module's rule.
            Host::lend(settings, |host| unsafe {
                (table.examine)(host, lent.as_ref(), every_mode, reply)
            })
        });
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let finding = |[subject, works, detail]: &[Vec<u8>; 3]| Finding {
            subject: text(subject),
            works: works == &[1],
            detail: text(detail),
        };
        Ok(strings.as_chunks().0.iter().map(finding).collect())
    }

    /// The two words by which kernels find the queues.
    pub fn state(&self) -> [u64; 2] {
        let mut words = [0; 2];
        // SAFETY: the module's rule.
        unsafe { (self.table.state)(self.instance, &mut words) };
        words
    }

    /// Registers this rank's part of a window, and returns what peers need to reach it.
    ///
    /// # Safety
    /// The memory stays valid until it is deregistered.
    pub unsafe fn register(&mut self, window: usize, memory: Span) -> Result<Vec<u8>> {
        let (result, strings) = Reply::collect(|reply| {
            // SAFETY: the module's rule, and the caller's promise.
            fallible(|fault| unsafe {
                (self.table.register)(self.instance, window, &memory, reply, fault)
            })
        });
        result.map(|()| strings.concat())
    }

    /// Takes what `register` returned on each rank.
    pub fn attach(&mut self, window: usize, keys: &[Vec<u8>]) -> Result<()> {
        let keys = Vec::from_iter(keys.iter().map(|key| Payload::from(&key[..])));
        // SAFETY: the module's rule.
        fallible(|fault| unsafe {
            (self.table.attach)(self.instance, window, keys.as_ptr(), keys.len(), fault)
        })
    }

    /// Undoes `register`.
    pub fn deregister(&mut self, window: usize) {
        // SAFETY: the module's rule.
        unsafe { (self.table.deregister)(self.instance, window) }
    }

    /// What the code that a kernel left in a fault means.
    pub fn explain(&self, code: u64) -> String {
        // SAFETY: the module's rule.
        let ask = |reply| unsafe { (self.table.explain)(self.instance, code, reply) };
        String::from_utf8_lossy(&Reply::collect(ask).1.concat()).into_owned()
    }

    /// Forgets failures, as far as the hardware allows, and says whether every request has ended.
    /// No kernel is running.
    pub fn recover(&mut self) -> Result<bool> {
        let mut is_idle = false;
        // SAFETY: the module's rule.
        fallible(|fault| unsafe { (self.table.recover)(self.instance, &mut is_idle, fault) })?;
        Ok(is_idle)
    }
}

impl Drop for ExportedQueues {
    fn drop(&mut self) {
        // SAFETY: the module's rule.
        unsafe { (self.table.close)(self.instance) }
    }
}
