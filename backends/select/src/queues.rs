//! Loads the queues that a plugin exports to kernels, and lends it the GPU.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use halyard_config::Settings;
use halyard_cuda::{Context, DeviceMemory, Pinned, Stream, sys};
use halyard_hal::plugin::queues::{
    AllGather, ExportedQueues, Finding, Gpu, Job, Owner, QueueTable,
};
use halyard_hal::{Error, ErrorKind, Result};

use crate::plugins;

/// A release is best done before the caller launches a kernel. But it waits for running ones, which
/// may be another rank's and waiting for this one, so after this long it goes on in the background.
const RELEASE_PATIENCE: Duration = Duration::from_millis(20);

/// Opens the queues of the plugin `name`, for the GPU with this ordinal or else for CPU threads.
///
/// All ranks call it together. If one fails, all do.
pub fn open_queues(
    name: &str,
    settings: &Settings,
    job: Job,
    gpu: Option<usize>,
    all: AllGather,
) -> Result<ExportedQueues> {
    let ready =
        table(name, settings).and_then(|table| Ok((table, gpu.map(Cuda::new).transpose()?)));
    let missing = all(&[ready.is_ok().into()])?.iter().position(|answer| answer != &[1]);
    let (table, gpu) = ready?;
    if let Some(rank) = missing {
        let why = format_args!("rank {rank} cannot load the {name} plugin");
        return Err(Error::new(ErrorKind::Unsupported, why));
    }
    // SAFETY: it is the plugin's table.
    unsafe { ExportedQueues::open(table, settings, job, gpu, all) }
}

/// Has the plugin `name` try its queues: in the mode that the settings choose, or in every mode.
pub fn examine_queues(
    name: &str,
    settings: &Settings,
    gpu: Option<usize>,
    every_mode: bool,
) -> Result<Vec<Finding>> {
    let (table, gpu) = (table(name, settings)?, gpu.map(Cuda::new).transpose()?);
    // SAFETY: it is the plugin's table.
    unsafe { ExportedQueues::examine(table, settings, gpu, every_mode) }
}

fn table(name: &str, settings: &Settings) -> Result<*const QueueTable> {
    let absent = || {
        let why = format_args!("libhalyard_backend_{name}.so is not installed");
        Error::new(ErrorKind::Unsupported, why)
    };
    let file = plugins::find(settings).remove(name).ok_or_else(absent)?;
    let table = plugins::symbol(&file, QueueTable::SYMBOL)?;
    // SAFETY: it is the plugin's table.
    unsafe { ExportedQueues::check(table) }.map_err(|why| plugins::invalid(&file, why))?;
    Ok(table)
}

struct Cuda {
    context: Context,
    stream: Stream,
    orders_writes: bool,
    held: Mutex<HashMap<u64, Box<dyn Send>>>,
}

impl Cuda {
    fn new(ordinal: usize) -> Result<Self> {
        let gpu = halyard_cuda::Gpu::get(ordinal as i32)?;
        let ordering = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING;
        let for_owner =
            sys::CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
        let (context, orders_writes) =
            (Context::primary(gpu)?, gpu.attribute(ordering) >= for_owner as i32);
        Ok(Self { context, stream: Stream::new(context)?, orders_writes, held: Mutex::default() })
    }

    fn held(&self) -> MutexGuard<'_, HashMap<u64, Box<dyn Send>>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hold(&self, address: u64, owner: impl Send + 'static) -> u64 {
        self.held().insert(address, Box::new(owner));
        address
    }
}

impl Gpu for Cuda {
    fn orders_writes(&self) -> bool {
        self.orders_writes
    }

    fn allocate(&self, length: usize) -> Result<u64> {
        let memory = DeviceMemory::new(self.context, length)?;
        Ok(self.hold(memory.address(), memory))
    }

    unsafe fn map(
        &self,
        address: u64,
        length: usize,
        registers: bool,
        owner: Owner,
    ) -> Result<u64> {
        let (start, owner) = (address as *mut u8, Arc::new(owner));
        // SAFETY: the caller's promise.
        let pin = |flags| unsafe { Pinned::new(self.context, start, length, flags, owner.clone()) };
        let pinned = match registers {
            // An emulated device's registers may be ordinary memory.
            true => pin(sys::CU_MEMHOSTREGISTER_IOMEMORY).or_else(|why| pin(0).map_err(|_| why)),
            false => pin(0),
        }?;
        Ok(self.hold(pinned.device_address(), pinned))
    }

    fn release(&self, address: u64) {
        self.held().remove(&address);
        halyard_cuda::settle(RELEASE_PATIENCE);
    }

    unsafe fn copy(&self, to: u64, from: u64, length: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream.copy_now(to, from, length) }
    }

    unsafe fn store(&self, address: u64, value: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream.write_word(address, value) }?;
        self.stream.synchronize()
    }
}
