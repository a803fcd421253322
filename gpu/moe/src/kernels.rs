//! Loads and launches the kernels: on a GPU's stream, or at once on the calling thread.

use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use halyard::Result;
use halyard_cuda::sys::{self, CUfunction};
use halyard_cuda::{Context, Gpu, cu};

use crate::Stream;
use crate::layout::{Call, SEND};

macro_rules! kernels {
    ($($kernel:ident = $symbol:ident in $threads:literal,)*) => {
        #[derive(Clone, Copy)]
        pub enum Kernel { $($kernel,)* }

        unsafe extern "C" { $(fn $symbol(call: &Call);)* }

        const ENTRIES: &[(&str, unsafe extern "C" fn(&Call), u32)] =
            &[$((concat!(stringify!($symbol), "\0"), $symbol, $threads),)*];
    };
}

// With the threads of a block, as in `kernels/kernels.cu`.
kernels! {
    Begin = halyard_moe_begin_kernel in 512,
    Mask = halyard_moe_mask_kernel in 512,
    Unmask = halyard_moe_unmask_kernel in 512,
    ReadMasks = halyard_moe_read_masks_kernel in 512,
    ExchangeTokens = halyard_moe_exchange_tokens_kernel in 256,
    Gather = halyard_moe_gather_kernel in 128,
    Claim = halyard_moe_claim_kernel in 512,
    Stage = halyard_moe_stage_kernel in 128,
    ExchangeOutputs = halyard_moe_exchange_outputs_kernel in 512,
    Reduce = halyard_moe_reduce_kernel in 128,
}

impl Kernel {
    /// How many blocks suit the call. Any other number but zero would give the same result.
    fn blocks(self, call: &Call) -> u32 {
        let Call { shape, tokens, top_k, halves, .. } = *call;
        match self {
            // One block to meet the ranks, and a warp for each two pieces of 1792 channels.
            Self::ExchangeTokens if halves & SEND != 0 => {
                1 + (tokens * shape.hidden.div_ceil(1792)).div_ceil(16)
            }
            // A warp for each row when the load is even, and an eighth more. Only the GPU knows.
            Self::Gather | Self::Stage => (shape.max_tokens * top_k).clamp(512, 8192) * 9 / 32,
            Self::Reduce => tokens * shape.hidden.div_ceil(4096),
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
    /// Whether a kernel can start before the one ahead of it has ended.
    overlaps: bool,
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
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION;
        // SAFETY: it writes one integer.
        unsafe { cu!(cuFuncGetAttribute(&mut target, attribute, first)) }?;
        let module = Box::leak(Box::new(Self { context, functions, overlaps: target >= 90 }));
        loaded.push(module);
        Ok(module)
    }
}

/// What runs the kernels.
#[derive(Clone, Copy)]
pub struct Processor(pub Option<&'static Module>);

impl Processor {
    pub fn open(gpu: Option<usize>) -> Result<Self> {
        gpu.map(Module::of).transpose().map(Self)
    }

    /// # Safety
    /// The stream and the call's pointers are valid until the kernel ends.
    pub unsafe fn launch(self, kernel: Kernel, call: &Call, stream: Stream) -> Result<()> {
        let (blocks, (_, on_cpu, threads)) = (kernel.blocks(call), ENTRIES[kernel as usize]);
        if blocks == 0 {
            return Ok(());
        }
        let Some(module) = self.0 else {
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
            sharedMemBytes: 0,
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

    /// Waits for every kernel of this process.
    pub fn synchronize(self) -> Result<()> {
        let Some(module) = self.0 else { return Ok(()) };
        let _current = module.context.enter()?;
        // SAFETY: it takes no argument.
        unsafe { cu!(cuCtxSynchronize()) }
    }
}
