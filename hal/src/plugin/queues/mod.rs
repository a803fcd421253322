//! Queues of a NIC that a backend exports to a GPU, so that kernels post to them.
//!
//! A plugin that can do so has a second symbol, a [`QueueTable`], which
//! [`export_queues!`](crate::export_queues) makes from a [`Queues`]. The plugin makes the queues
//! and keeps their keys, and its host gives it the GPU.

mod gpu;
mod guest;
mod host;

use std::ffi::{CStr, c_void};

pub use gpu::{Gpu, GpuTable, LentGpu, Owner};
use halyard_config::Settings;
pub use host::ExportedQueues;

use super::table::Instance;
use super::{Fault, Host};
use crate::{Payload, Result, Span};

/// Gives this rank's bytes to all ranks, and returns what each gave.
pub type AllGather<'a> = &'a dyn Fn(&[u8]) -> Result<Vec<Vec<u8>>>;

/// The size of a communicator, and this rank's place in it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Job {
    /// This rank.
    pub rank: usize,
    /// How many ranks there are.
    pub ranks: usize,
    /// How many contexts each has.
    pub contexts: usize,
    /// How many completion counters each has.
    pub counters: usize,
}

/// One thing that was tried on this machine.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What was tried.
    pub subject: String,
    /// Whether it worked.
    pub works: bool,
    /// What was learnt, or why it failed and how to mend that.
    pub detail: String,
}

/// One rank's queues. Without a GPU they are in host memory, and CPU threads post to them.
///
/// # Safety
/// No copy of a [`LentGpu`] is used after `examine` returns, `open` fails, or its result is dropped.
pub unsafe trait Queues: Send + Sized {
    /// Makes and connects them. Every rank gathers equally often, even one that fails.
    fn open(settings: &Settings, job: Job, gpu: Option<LentGpu>, all: AllGather) -> Result<Self>;

    /// The two words by which kernels find them.
    fn state(&self) -> [u64; 2];

    /// Registers this rank's part of a window, and returns what peers need to reach it.
    ///
    /// # Safety
    /// The memory stays valid until it is deregistered.
    unsafe fn register(&mut self, window: usize, memory: Span) -> Result<Vec<u8>>;

    /// Takes what `register` returned on each rank.
    fn attach(&mut self, window: usize, keys: &[Vec<u8>]) -> Result<()>;

    /// Undoes `register`.
    fn deregister(&mut self, window: usize);

    /// What the code that a kernel left in a fault means.
    fn explain(&self, code: u64) -> String;

    /// Forgets failures, as far as the hardware allows, and says whether every request has ended.
    /// No kernel is running.
    fn recover(&mut self) -> Result<bool>;

    /// Tries the mode that the settings choose, or with `every_mode` each that there is.
    fn examine(settings: &Settings, gpu: Option<LentGpu>, every_mode: bool) -> Vec<Finding>;
}

/// Adds a type that implements [`Queues`] to this plugin.
#[doc(hidden)]
#[macro_export]
macro_rules! export_queues {
    ($queues:ty) => {
        /// The symbol that Halyard's device API looks for.
        #[unsafe(no_mangle)]
        pub static HALYARD_QUEUES: $crate::plugin::queues::QueueTable =
            $crate::plugin::queues::QueueTable::of::<$queues>();
    };
}

/// The functions of [`Queues`], in C. A [`Reply`] takes what their namesakes return.
#[allow(missing_docs)]
#[repr(C)]
pub struct QueueTable {
    /// [`QueueTable::VERSION`]. It comes first in every version.
    pub version: u32,
    /// The size of this table in bytes.
    pub size: u32,
    pub open:
        unsafe extern "C" fn(&Host<'_>, &Job, Option<&GpuTable>, Gather, &mut Fault) -> Instance,
    pub close: unsafe extern "C" fn(Instance),
    pub state: unsafe extern "C" fn(Instance, &mut [u64; 2]),
    pub register: unsafe extern "C" fn(Instance, usize, &Span, Reply, &mut Fault) -> bool,
    pub attach:
        unsafe extern "C" fn(Instance, usize, *const Payload<'_>, usize, &mut Fault) -> bool,
    pub deregister: unsafe extern "C" fn(Instance, usize),
    pub explain: unsafe extern "C" fn(Instance, u64, Reply),
    pub recover: unsafe extern "C" fn(Instance, &mut bool, &mut Fault) -> bool,
    /// Replies with three strings for each finding: its subject, the byte 0 or 1, and its detail.
    pub examine: unsafe extern "C" fn(&Host<'_>, Option<&GpuTable>, bool, Reply),
}

impl QueueTable {
    /// Changes whenever a type that crosses does, those that kernels read included.
    pub const VERSION: u32 = 1;
    /// The name under which a plugin exports it.
    pub const SYMBOL: &CStr = c"HALYARD_QUEUES";
}

/// An [`AllGather`]. It replies once for each rank.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Gather {
    context: *const c_void,
    call: unsafe extern "C" fn(*const c_void, Payload<'_>, Reply, &mut Fault) -> bool,
}

/// Takes any number of byte strings, during the call that it is passed to.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Reply {
    context: *mut c_void,
    take: unsafe extern "C" fn(*mut c_void, Payload<'_>),
}

impl Reply {
    /// Runs `call`, and gives its result with what it replied.
    fn collect<T>(call: impl FnOnce(Self) -> T) -> (T, Vec<Vec<u8>>) {
        unsafe extern "C" fn take(strings: *mut c_void, payload: Payload<'_>) {
            let mut bytes = Vec::new();
            payload.append_to(&mut bytes);
            // SAFETY: it is the vector below.
            unsafe { (*strings.cast::<Vec<Vec<u8>>>()).push(bytes) };
        }
        let mut strings = Vec::new();
        (call(Self { context: (&raw mut strings).cast(), take }), strings)
    }

    fn give(self, bytes: &[u8]) {
        // SAFETY: no reply is kept past its call.
        unsafe { (self.take)(self.context, bytes.into()) }
    }
}
