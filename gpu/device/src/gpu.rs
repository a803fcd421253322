//! A rank's GPU: the memory that it owns, the memory of its peers, and copies that need no SM.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use halyard::{Error, ErrorKind, Result};
use halyard_cuda::sys::{
    CUdevice_P2PAttribute, CUresult, CUstreamBatchMemOpParams, CUstreamBatchMemOpType,
    CUstreamCaptureMode,
};
use halyard_cuda::{Context, DeviceMemory, Entered, Export, Stream, Ticket, cu};
use zerocopy::{FromBytes, IntoBytes};

use crate::invalid;

/// The driver packs smaller allocations together, and a peer would map them all.
const PAGE: usize = 2 << 20;

/// What this process has on offer. The driver lets no process import its own.
static OFFERED: Mutex<Vec<Weak<Allocation>>> = Mutex::new(Vec::new());

pub struct Gpu {
    pub context: Context,
    device: &'static halyard_cuda::Gpu,
    uuid: String,
    stream: Stream,
}

/// A rank's part of a window.
pub struct Allocation {
    memory: DeviceMemory,
    ticket: Option<Ticket>,
}

impl Allocation {
    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    /// What [`Gpu::import`] takes.
    pub fn export(&self) -> Vec<u8> {
        self.ticket.as_ref().map_or(Vec::new(), |ticket| ticket.as_bytes().into())
    }
}

/// Another rank's part.
pub enum Import {
    OfThisProcess(Arc<Allocation>),
    OfAnother(halyard_cuda::Import),
}

impl Import {
    pub fn address(&self) -> u64 {
        match self {
            Self::OfThisProcess(allocation) => allocation.address(),
            Self::OfAnother(import) => import.address(),
        }
    }
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let device = halyard_cuda::Gpu::get(ordinal.try_into().unwrap_or(i32::MAX))?;
        let context = Context::primary(device)?;
        let (uuid, stream) = (device.uuid.to_string(), Stream::new(context)?);
        Ok(Arc::new(Self { context, device, uuid, stream }))
    }

    pub fn ordinal(&self) -> usize {
        self.device.ordinal as usize
    }

    pub fn uuid(&self) -> &str {
        &self.uuid
    }

    pub fn under_mps(&self) -> bool {
        self.device.under_mps()
    }

    pub fn enter(&self) -> Result<Entered> {
        self.context.enter()
    }

    /// Makes the context current for good, in a thread that is Halyard's own.
    pub fn adopt_thread(&self) -> Result<()> {
        // Otherwise this thread's queries would spoil any graph that the program is capturing.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one value.
        _ = unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        self.enter().map(std::mem::forget)
    }

    /// Whether this GPU's atomics on the memory of the GPU `uuid` are atomic with that one's.
    /// They are over NVLink, and not over PCIe.
    pub fn has_atomics_on(&self, uuid: &str) -> bool {
        let all = halyard_cuda::Gpu::all().unwrap_or_default();
        let Some(other) = all.iter().find(|gpu| gpu.uuid.to_string() == uuid) else {
            halyard_config::warn_once!(
                "kernels take a slower route to {uuid}, which this process cannot see; \
                 add it to CUDA_VISIBLE_DEVICES"
            );
            return false;
        };
        let native = CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        let (from, to, mut value) = (self.device.ordinal, other.ordinal, 0);
        // SAFETY: it writes one integer.
        from == to
            || unsafe { cu!(cuDeviceGetP2PAttribute(&mut value, native, from, to)) }.is_ok()
                && value != 0
    }

    /// Zeroes.
    pub fn allocate(&self, size: usize) -> Result<Arc<Allocation>> {
        let _current = self.enter()?;
        let memory = DeviceMemory::new(self.context, size.next_multiple_of(PAGE))?;
        // SAFETY: the memory is new, and outlives the wait.
        unsafe { cu!(cuMemsetD8Async(memory.address(), 0, size, self.stream.raw())) }?;
        self.stream.synchronize()?;
        let described = halyard_cuda::Allocation::of(memory.address())?;
        described.make_synchronous()?;
        let export = Export::new(&described).inspect_err(|why| halyard_config::info!("{why}"));
        let allocation = Arc::new(Allocation { memory, ticket: export.ok().map(|it| it.ticket) });
        let mut offered = OFFERED.lock().unwrap_or_else(PoisonError::into_inner);
        offered.retain(|earlier| earlier.strong_count() > 0);
        offered.push(Arc::downgrade(&allocation));
        Ok(allocation)
    }

    pub fn import(&self, exported: &[u8], size: usize) -> Result<Import> {
        let unshared = || Error::new(ErrorKind::Unsupported, "its driver gives no IPC handles");
        let ticket = Ticket::read_from_bytes(exported).map_err(|_| unshared())?;
        let offered = OFFERED.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(own) =
            offered.iter().filter_map(Weak::upgrade).find(|it| it.ticket == Some(ticket))
        {
            return self.open_access_to(own.memory.context()).map(|()| Import::OfThisProcess(own));
        }
        let import = halyard_cuda::Import::open(self.context, &ticket, None)?;
        if import.length() < size {
            return Err(invalid(format_args!("it has {} bytes, not {size}", import.length())));
        }
        Ok(Import::OfAnother(import))
    }

    fn open_access_to(&self, other: Context) -> Result<()> {
        if other == self.context {
            return Ok(());
        }
        let _current = self.enter()?;
        // SAFETY: primary contexts are never released.
        match unsafe { cu!(raw cuCtxEnablePeerAccess(other.raw(), 0)) }? {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            code => halyard_cuda::check("cuCtxEnablePeerAccess", code),
        }
    }

    /// Fails unless the whole range is this GPU's memory.
    pub fn check_holds(&self, address: u64, length: usize) -> Result<()> {
        let mut next = address;
        while next < address.saturating_add(length as u64) {
            let allocation = halyard_cuda::Allocation::of(next)?;
            if allocation.gpu.uuid != self.device.uuid || allocation.end() <= next {
                return Err(invalid(format_args!("{next:#x} is not memory of {}", self.uuid)));
            }
            next = allocation.end();
        }
        Ok(())
    }

    /// # Safety
    /// Both ranges are valid.
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, length: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream.copy_now(to as u64, from as u64, length) }
    }

    /// Waits for every kernel of this process.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: it takes no argument.
        unsafe { cu!(cuCtxSynchronize()) }
    }
}

/// The proxy's stream. Its calls spare themselves the look at which context is current, so only a
/// thread that the GPU has adopted makes them.
pub struct Conveyor {
    stream: Stream,
    /// Stores that the driver has not been given yet. One call for all costs little more than one.
    stores: Vec<CUstreamBatchMemOpParams>,
}

impl Conveyor {
    /// The driver's limit.
    const MOST_STORES: usize = 255;

    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { stream: Stream::new(gpu.context)?, stores: Vec::new() })
    }

    /// Stores 4 or 8 aligned bytes, once all that is before it on the stream can be seen. It may
    /// wait for the next [`Conveyor::submit`].
    ///
    /// # Safety
    /// They are GPU or pinned memory until then.
    pub unsafe fn store(&mut self, address: u64, width: usize, value: u64) -> Result<()> {
        let mut store = CUstreamBatchMemOpParams { pad: [0; 6] };
        store.writeValue.operation = match width {
            8 => CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_64,
            _ => CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32,
        };
        store.writeValue.address = address;
        store.writeValue.__bindgen_anon_1.value64 = value;
        self.stores.push(store);
        if self.stores.len() == Self::MOST_STORES { self.submit() } else { Ok(()) }
    }

    pub fn submit(&mut self) -> Result<()> {
        let (count, stores) = (self.stores.len() as u32, self.stores.as_mut_ptr());
        if count > 0 {
            // SAFETY: the promises made to `store`.
            unsafe { cu!(cuStreamBatchMemOp_v2(self.stream.raw(), count, stores, 0)) }?;
            self.stores.clear();
        }
        Ok(())
    }

    /// # Safety
    /// One range is pinned and the other the GPU's, until the copy ends.
    pub unsafe fn copy(&mut self, to: u64, from: u64, length: usize) -> Result<()> {
        self.submit()?;
        // SAFETY: the caller's promise.
        unsafe { cu!(cuMemcpyAsync(to, from, length, self.stream.raw())) }
    }

    /// Fails if the context has, as when a kernel crashes.
    pub fn check(&self) -> Result<()> {
        self.stream.is_idle().map(drop)
    }
}
