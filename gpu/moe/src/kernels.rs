//! Loads and launches the kernels: on a GPU's stream, or at once on the calling thread.

use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use halyard::Result;
use halyard_cuda::sys::{
    self, CUdevice_attribute as Property, CUfunction, CUfunction_attribute as Attribute,
};
use halyard_cuda::{Context, Gpu, cu};
use halyard_device::Communicator;

use crate::Stream;
use crate::layout::{Call, RECEIVE, SEND};

macro_rules! kernels {
    ($($kernel:ident = $symbol:ident in $threads:literal,)*) => {
        #[derive(Clone, Copy)]
        pub enum Kernel { $($kernel,)* }

        unsafe extern "C" { $(fn $symbol(call: &Call);)* }

        const ENTRIES: &[(&str, unsafe extern "C" fn(&Call), u32)] =
            &[$((concat!(stringify!($symbol), "\0"), $symbol, $threads),)*];
    };
}

// With the threads of a block. One of 1024 fills an SM.
kernels! {
    Begin = halyard_moe_begin_kernel in 512,
    Mask = halyard_moe_mask_kernel in 512,
    Unmask = halyard_moe_unmask_kernel in 512,
    ReadMasks = halyard_moe_read_masks_kernel in 512,
    ExchangeTokens = halyard_moe_exchange_tokens_kernel in 1024,
    Gather = halyard_moe_gather_kernel in 1024,
    Claim = halyard_moe_claim_kernel in 512,
    Relay = halyard_moe_relay_kernel in 1024,
    Stage = halyard_moe_stage_kernel in 1024,
    ExchangeOutputs = halyard_moe_exchange_outputs_kernel in 1024,
    Reduce = halyard_moe_reduce_kernel in 1024,
    ExchangeTokensDirect = halyard_moe_exchange_tokens_direct_kernel in 1024,
    ClaimDirect = halyard_moe_claim_direct_kernel in 512,
    ExchangeOutputsDirect = halyard_moe_exchange_outputs_direct_kernel in 1024,
}

/// Kernels that wait leave these to other work, such as the proxy's copies.
const SPARE_SMS: u32 = 4;
/// The shared memory of a courier from sm_90 on, as in `kernels/relay.cuh`.
const COURIER_BYTES: i32 = 14 << 10;
/// More of them leave rows waiting until the cache has let go of them.
const MAX_COURIERS: i32 = 7;

impl Kernel {
    /// Its shorter form, for ranks that all map each other.
    fn direct(self) -> Self {
        match self {
            Self::ExchangeTokens => Self::ExchangeTokensDirect,
            Self::Claim => Self::ClaimDirect,
            Self::ExchangeOutputs => Self::ExchangeOutputsDirect,
            other => other,
        }
    }

    /// How many blocks suit the call, for a rank that may hold `sms` while it waits for others.
    fn blocks(self, call: &Call, sms: u32) -> u32 {
        let Call { shape, tokens, halves, .. } = *call;
        match self {
            Self::ExchangeTokensDirect if halves & RECEIVE != 0 => sms,
            // One block meets the ranks, and the others pack the tokens.
            Self::ExchangeTokens | Self::ExchangeTokensDirect if halves & SEND != 0 => {
                sms.min(1 + (tokens * shape.hidden).div_ceil(8192))
            }
            Self::Reduce if tokens == 0 => 0,
            Self::Gather | Self::Relay | Self::Stage | Self::Reduce => sms,
            _ => 1,
        }
    }
}

#[repr(align(16))]
struct Image<T: ?Sized>(T);

static IMAGE: &Image<[u8]> = &Image(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

/// The kernels in a primary context. They stay loaded, since graphs may outlive a buffer.
pub struct Module {
    pub context: Context,
    functions: Vec<usize>,
    sms: u32,
    /// Whether a kernel can start before the one ahead of it has ended.
    overlaps: bool,
    /// The dynamic shared memory of [`Kernel::Relay`].
    relay_bytes: u32,
}

impl Module {
    fn of(ordinal: usize) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&Module>> = Mutex::new(Vec::new());
        let gpu = Gpu::get(ordinal as i32)?;
        let context = Context::primary(gpu)?;
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(module) = loaded.iter().find(|module| module.context == context) {
            return Ok(module);
        }
        let (_current, mut module) = (context.enter()?, null_mut());
        // SAFETY: the image is nvcc's, and the call writes one handle.
        unsafe { cu!(cuModuleLoadData(&mut module, IMAGE.0.as_ptr().cast())) }.map_err(|why| {
            let remedy =
                "build them with CUDAARCHS set for it, and an NVCC no newer than its driver";
            let message = format_args!("the kernels do not load on {}: {why}; {remedy}", gpu.name);
            halyard::Error::new(halyard::ErrorKind::Unsupported, message)
        })?;
        // This also loads each now: a first launch would wait for a kernel that waits for a peer.
        let find = |(name, ..): &(&str, _, _)| {
            let mut function = null_mut();
            // SAFETY: the name ends in a null, and the call writes one handle.
            unsafe { cu!(cuModuleGetFunction(&mut function, module, name.as_ptr().cast())) }?;
            Ok(function as usize)
        };
        let functions: Vec<_> = ENTRIES.iter().map(find).collect::<Result<_>>()?;
        // It is the code's target that counts: a later GPU may be running an earlier one's PTX.
        let (mut target, first) = (0, functions[0] as CUfunction);
        let attribute = Attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION;
        // SAFETY: it writes one integer.
        unsafe { cu!(cuFuncGetAttribute(&mut target, attribute, first)) }?;
        let (overlaps, mut relay_bytes) = (target >= 90, 0);
        if overlaps {
            let room =
                gpu.attribute(Property::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
            // The kernel's other shared memory is less than a courier's.
            relay_bytes = (room / COURIER_BYTES - 1).min(MAX_COURIERS) * COURIER_BYTES;
            let relay = functions[Kernel::Relay as usize] as CUfunction;
            let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: it takes no pointer but the kernel.
            unsafe { cu!(cuFuncSetAttribute(relay, limit, relay_bytes)) }?;
        }
        let sms = gpu.attribute(Property::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) as u32;
        let relay_bytes = relay_bytes as u32;
        let module = Box::leak(Box::new(Self { context, functions, sms, overlaps, relay_bytes }));
        loaded.push(module);
        Ok(module)
    }
}

/// What runs the kernels.
#[derive(Clone, Copy)]
pub struct Processor {
    pub module: Option<&'static Module>,
    /// This rank's share of its GPU.
    sms: u32,
    /// Whether this rank maps every other, and is mapped by it.
    pub all_direct: bool,
}

impl Processor {
    pub fn open(communicator: &Communicator) -> Result<Self> {
        let module = communicator.gpu().map(Module::of).transpose()?;
        let usable = module.map_or(0, |module| module.sms.saturating_sub(SPARE_SMS));
        Ok(Self {
            module,
            sms: (usable / communicator.ranks_on_gpu() as u32).max(1),
            all_direct: false,
        })
    }

    /// # Safety
    /// The stream and the call's pointers are valid until the kernel ends.
    pub unsafe fn launch(self, kernel: Kernel, call: &Call, stream: Stream) -> Result<()> {
        let kernel = if self.all_direct { kernel.direct() } else { kernel };
        let (blocks, (_, on_cpu, threads)) =
            (kernel.blocks(call, self.sms), ENTRIES[kernel as usize]);
        if blocks == 0 {
            return Ok(());
        }
        let Some(module) = self.module else {
            // SAFETY: the caller's promise.
            unsafe { on_cpu(call) };
            return Ok(());
        };
        // SAFETY: zero is a value of every field.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id =
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: if matches!(kernel, Kernel::Relay) { module.relay_bytes } else { 0 },
            hStream: stream.cast(),
            attrs: &mut overlap,
            numAttrs: module.overlaps.into(),
        };
        let function = module.functions[kernel as usize] as CUfunction;
        let mut arguments = [std::ptr::from_ref(call).cast_mut().cast()];
        let _current = module.context.enter()?;
        // SAFETY: the caller's promise, and each kernel takes one `Call`.
        unsafe { cu!(cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), null_mut())) }
    }

    /// # Safety
    /// The word is in this processor's memory, and no kernel is writing it.
    pub unsafe fn read(self, word: *const u32) -> Result<u32> {
        // SAFETY: the caller's promise.
        let Some(module) = self.module else { return Ok(unsafe { word.read() }) };
        let (_current, mut value) = (module.context.enter()?, 0u32);
        // SAFETY: the caller's promise, and it writes four bytes.
        unsafe { cu!(cuMemcpyDtoH_v2((&raw mut value).cast(), word as u64, 4)) }?;
        Ok(value)
    }

    /// Waits for every kernel of this process.
    pub fn synchronize(self) -> Result<()> {
        let Some(module) = self.module else { return Ok(()) };
        let _current = module.context.enter()?;
        // SAFETY: it takes no argument.
        unsafe { cu!(cuCtxSynchronize()) }
    }
}
