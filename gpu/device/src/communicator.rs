//! An open communicator, as its host holds it.

use std::mem::{ManuallyDrop, offset_of};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, process, thread};

use halyard::{Error, ErrorKind, Result, Settings};
use halyard_bootstrap::Job;

use crate::gpu::Gpu;
use crate::layout::{Fetches, Plan, Queue, State};
use crate::memory::{self, Pinned};
use crate::proxy::Proxy;
use crate::windows::Windows;
use crate::{Builder, Fault, Handle, Placement, Route, Status, Subject, Team, Window, proxy};

/// One rank of a group whose kernels communicate. A process may hold several, and any thread may
/// call. All ranks make the collective calls in the same order.
///
/// Dropping it is [`Communicator::close`].
pub struct Communicator {
    /// A forked child must not drop these.
    parts: ManuallyDrop<Parts>,
    handle: Handle,
    plan: Plan,
    routes: Vec<Route>,
    close_timeout: Duration,
    process: u32,
    closed: bool,
    pub(crate) ranks_on_gpu: usize,
    pub(crate) job: Option<Job>,
}

struct Parts {
    /// First, so that it has stopped before any window is freed.
    proxy: proxy::Thread,
    windows: Mutex<Windows>,
    /// A [`Fault`], which kernels write.
    record: Pinned,
    gpu: Option<Arc<Gpu>>,
}

impl Communicator {
    /// Starts from the settings of the site file and the environment.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(
        proxy: proxy::Thread,
        windows: Windows,
        record: Pinned,
        handle: Handle,
        plan: Plan,
        routes: Vec<Route>,
        settings: &Settings,
    ) -> Result<Self> {
        let gpu = windows.neighbours.gpu.clone();
        let parts = ManuallyDrop::new(Parts { proxy, windows: Mutex::new(windows), record, gpu });
        let (close_timeout, process) = (settings.close_timeout, process::id());
        let (closed, ranks_on_gpu, job) = (false, 1, None);
        let this =
            Self { parts, handle, plan, routes, close_timeout, process, closed, ranks_on_gpu, job };
        this.set_timeout(settings.device_timeout).map(|()| this)
    }

    /// What kernels take. It is valid until the communicator closes.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.handle.rank as usize
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.plan.ranks
    }

    /// The ordinal of this rank's GPU, if it has one.
    pub fn gpu(&self) -> Option<usize> {
        self.parts.gpu.as_deref().map(Gpu::ordinal)
    }

    /// How many ranks use this rank's GPU, itself included. A kernel that waits for them must leave
    /// them their share of the SMs.
    pub fn ranks_on_gpu(&self) -> usize {
        self.ranks_on_gpu
    }

    /// All ranks.
    pub fn world(&self) -> Team {
        Team::world(self.rank(), self.ranks())
    }

    /// The ranks on this machine. It is empty if they are not evenly spaced.
    pub fn node(&self) -> Team {
        self.handle.node
    }

    /// The ranks that have this one's place on their machines. It is empty if they are not evenly
    /// spaced.
    pub fn rail(&self) -> Team {
        self.handle.rail
    }

    /// How this rank's kernels reach `rank`, if there is one.
    pub fn route(&self, rank: usize) -> Option<Route> {
        self.routes.get(rank).copied()
    }

    /// Collective. `size` bytes of zeroes on every rank, aligned to 256.
    pub fn allocate(&self, size: usize, placement: Placement) -> Result<Window> {
        self.with_windows(|windows| windows.allocate(size, placement))
    }

    /// Makes the caller's own GPU memory, aligned to 8, a window that peers cannot name: a source of
    /// puts and a target of gets.
    ///
    /// # Safety
    /// The memory stays allocated until the window is freed or the communicator closes.
    pub unsafe fn register(&self, memory: *mut u8, size: usize) -> Result<Window> {
        self.with_windows(|windows| windows.register(memory as u64, size))
    }

    /// This rank's operations on the window must be complete. If it was allocated, the call is
    /// collective and, like `cudaFree`, waits for every running kernel of this process.
    pub fn free(&self, window: Window) -> Result<()> {
        self.with_windows(|windows| windows.free(window))
    }

    /// Collective. Waits on the host until all ranks have called it.
    pub fn barrier(&self) -> Result<()> {
        self.with_windows(|windows| windows.neighbours.ranks.all_gather(&[]).map(drop))
    }

    /// The first call that failed in this rank's kernels. It does not wait for the GPU.
    pub fn fault(&self) -> Option<Fault> {
        (!self.is_inherited() && self.fault_status().load(Acquire) != 0).then(|| {
            // SAFETY: a kernel writes the status last, and then leaves the record alone.
            let mut fault = unsafe { self.parts.record.pointer().cast::<Fault>().read_volatile() };
            fault.rank = self.handle.rank as i32;
            fault
        })
    }

    /// The same as an error.
    pub fn check(&self) -> Result<()> {
        let Some(fault) = self.fault() else { return Ok(()) };
        // Another thread may hold the lock through a long collective call.
        let windows = self.parts.windows.try_lock().ok();
        let nic = windows.as_ref().and_then(|windows| windows.nic.as_ref());
        let explanation = match (fault.status(), fault.subject()) {
            (Status::Failed | Status::PeerLost, Subject::Completion) => {
                nic.map(|nic| nic.explain(fault.seen()))
            }
            (Status::TimedOut, _) => nic.map(|nic| nic.explain(0)),
            _ => None,
        };
        Err(match explanation.filter(|text| !text.is_empty()) {
            Some(text) => Error::new(fault.kind(), format_args!("{fault}; {text}")),
            None => Error::new(fault.kind(), fault),
        })
    }

    /// Ends this rank's waits, present and future, with the status `Aborted`.
    pub fn abort(&self) -> Result<()> {
        self.write(self.plan.state() + offset_of!(State, aborted), &1u32)
    }

    /// Replaces `HALYARD_DEVICE_TIMEOUT`, also for kernels that are running or captured in a graph.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let nanoseconds = u64::try_from(timeout.as_nanos()).unwrap_or(u64::MAX);
        self.write(self.plan.state() + offset_of!(State, timeout_ns), &nanoseconds)
    }

    /// Forgets the fault and the abort. None of this rank's kernels may be using the communicator.
    ///
    /// If a call gave up waiting for room, what its context was given after it is dropped.
    pub fn recover(&self) -> Result<()> {
        let is_nic_idle = self
            .with_windows(|windows| windows.nic.as_mut().map_or(Ok(true), |nic| nic.recover()))?;
        for context in 0..self.plan.contexts {
            let (queue, mut reserved) = (self.plan.queue(context), 0u64);
            let from = self.in_home(queue + offset_of!(Queue, reserved));
            // SAFETY: both are whole words.
            unsafe { memory::copy(self.parts.gpu.as_ref(), (&raw mut reserved).cast(), from, 8) }?;
            let is_proxy_idle =
                self.parts.proxy.chores().run(move |proxy| proxy.recover(context, reserved))??;
            // The result of a fetch that was given up may still be on its way.
            if is_nic_idle && is_proxy_idle {
                self.write(queue + offset_of!(Queue, fetches), &[0u8; size_of::<Fetches>()])?;
            }
            self.write(queue + offset_of!(Queue, seen_failure), &0u64)?;
        }
        self.fault_status().store(0, Release);
        self.write(self.plan.state() + offset_of!(State, aborted), &0u32)?;
        self.write(self.plan.state() + offset_of!(State, faulted), &0u32)
    }

    /// Aborts waits, finishes what was posted, serves the other ranks until they close too, and
    /// frees every window. If that takes more than `HALYARD_CLOSE_TIMEOUT`, it says so and closes.
    /// From then on the others' barriers and allocations fail. In a forked child it does nothing.
    pub fn close(mut self) -> Result<()> {
        self.see_out()
    }

    fn see_out(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.closed, true) || self.is_inherited() {
            return Ok(());
        }
        let (start, aborted) = (Instant::now(), self.abort());
        let left = || self.close_timeout.saturating_sub(start.elapsed());
        let drained = loop {
            let ask = |proxy: &mut Proxy| proxy.check().map(|()| proxy.is_drained());
            match self.parts.proxy.chores().run(ask).flatten() {
                Ok(false) if left().is_zero() => {
                    let message = "closed with operations that HALYARD_CLOSE_TIMEOUT cut short";
                    break Err(Error::new(ErrorKind::TimedOut, message));
                }
                Ok(false) => thread::sleep(Duration::from_micros(200)),
                other => break other.map(drop),
            }
        };
        let met = self.with_windows(|windows| windows.neighbours.ranks.take_leave(left()));
        // No kernel may outlive the memory that it uses.
        let idle = self.parts.gpu.as_ref().map_or(Ok(()), |gpu| gpu.synchronize());
        aborted.and(drained).and(met).and(idle)
    }

    /// A forked child has no proxy and no pinned memory, and may share the parent's windows.
    fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    fn refuse_child(&self) -> Result<()> {
        let why = "a forked child can only close its parent's communicator";
        if self.is_inherited() { Err(Error::new(ErrorKind::Invalid, why)) } else { Ok(()) }
    }

    fn with_windows<T>(&self, call: impl FnOnce(&mut Windows) -> Result<T>) -> Result<T> {
        self.refuse_child()?;
        let _current = self.parts.gpu.as_ref().map(|gpu| gpu.enter()).transpose()?;
        call(&mut self.parts.windows.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn fault_status(&self) -> &AtomicU32 {
        // SAFETY: the record starts with its status, and lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.parts.record.pointer().cast()) }
    }

    fn in_home(&self, offset: usize) -> *mut u8 {
        (self.handle.cells + offset as u64) as *mut u8
    }

    fn write<T>(&self, offset: usize, value: &T) -> Result<()> {
        self.refuse_child()?;
        let (to, from) = (self.in_home(offset), std::ptr::from_ref(value).cast());
        // SAFETY: callers name a field of window 0 that has this type's size.
        unsafe { memory::copy(self.parts.gpu.as_ref(), to, from, size_of::<T>()) }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        if let Err(error) = self.see_out() {
            halyard_config::warn!("{error}");
        }
        let gpu = self.parts.gpu.clone();
        let _current = gpu.as_ref().map(|gpu| gpu.enter());
        // SAFETY: nothing uses the parts after this.
        unsafe { ManuallyDrop::drop(&mut self.parts) };
        if gpu.is_some() {
            halyard_cuda::settle(self.close_timeout);
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields.field("rank", &self.rank()).field("routes", &self.routes).finish_non_exhaustive()
    }
}
