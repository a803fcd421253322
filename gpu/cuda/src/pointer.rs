//! What kind of memory an address is in.
//!
//! Nothing reports a free, so an answer holds only while the program keeps the memory. Whoever
//! keeps one for longer compares [`Allocation::id`].

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

use halyard_hal::{Error, ErrorKind, MemoryKind, Result, Span};

use crate::sys::CUpointer_attribute::*;
use crate::sys::{self, CUcontext, CUmemorytype, CUpointer_attribute, CUresult};
use crate::{Context, Gpu, cu, program_has_cuda};

/// The kind of memory at an address.
#[derive(Clone, Copy, Debug)]
pub enum Pointer {
    /// Host memory that CUDA knows nothing of.
    Host,
    /// Host memory that a GPU can copy to and from directly.
    Pinned,
    /// Memory that only the driver should copy.
    Device(Allocation),
}

/// What made an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    /// `cudaMalloc`.
    Plain,
    /// `cudaMallocAsync`.
    Pool,
    /// `cuMemCreate` and `cuMemMap`.
    Virtual,
    /// `cudaMallocManaged`.
    Managed,
}

/// An allocation on a GPU. For virtual memory it is one mapped chunk, and a buffer may run on into
/// the next.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Allocation {
    /// What made it.
    pub allocator: Allocator,
    /// Its first address.
    pub base: u64,
    /// Its length in bytes.
    pub length: usize,
    /// A number that no other allocation of this process has had.
    pub id: u64,
    /// Where it is.
    pub gpu: &'static Gpu,
    /// Pools and virtual memory belong to no context.
    owner: Option<Context>,
    synchronous: bool,
    /// For virtual memory, whether it was made to be exported as a descriptor.
    pub(crate) exportable: bool,
}

/// Asks for several attributes at once, and says whether the driver answered.
///
/// # Safety
/// Each place has room for its attribute.
unsafe fn ask<const N: usize>(address: u64, list: [(CUpointer_attribute, *mut c_void); N]) -> bool {
    let (mut names, mut places) = (list.map(|it| it.0), list.map(|it| it.1));
    let (names, places) = (names.as_mut_ptr(), places.as_mut_ptr());
    // SAFETY: the caller's promise.
    unsafe { cu!(raw cuPointerGetAttributes(N as u32, names, places, address)) }
        .is_ok_and(|code| code == CUresult::CUDA_SUCCESS)
}

fn place<T>(value: &mut T) -> *mut c_void {
    std::ptr::from_mut(value).cast()
}

impl Pointer {
    /// Asks the driver. That neither initialises it nor needs a context: until the program has
    /// done the first, all memory is the host's.
    pub fn of(address: u64) -> Result<Self> {
        let (mut place_type, mut managed) = (0u32, 0u32);
        // SAFETY: both attributes are 32 bits wide.
        let answered = unsafe {
            ask(
                address,
                [
                    (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, place(&mut place_type)),
                    (CU_POINTER_ATTRIBUTE_IS_MANAGED, place(&mut managed)),
                ],
            )
        };
        if !answered || place_type == 0 {
            Ok(Self::Host)
        } else if place_type == CUmemorytype::CU_MEMORYTYPE_HOST as u32 && managed == 0 {
            Ok(Self::Pinned)
        } else {
            Allocation::describe(address, managed != 0).map(Self::Device)
        }
    }
}

/// The span with its kind settled. One on a GPU is checked to lie within its memory, and made safe
/// to copy outside the program's streams.
pub fn inspect(span: Span) -> Result<Span> {
    let asked = !span.is_empty() && span.kind() != MemoryKind::Host && program_has_cuda();
    let pointer = if asked { Pointer::of(span.address() as u64)? } else { Pointer::Host };
    let Pointer::Device(first) = pointer else { return Ok(span.with_kind(MemoryKind::Host)) };
    if span.len() as u64 > first.end() - span.address() as u64 {
        Allocation::under(span).try_for_each(|allocation| allocation.map(drop))?;
    }
    if let Err(why) = first.make_synchronous() {
        halyard_config::warn_once!("{why}; synchronize the GPU between a cudaMemcpy and a send");
    }
    Ok(span.with_kind(MemoryKind::Cuda))
}

/// [`inspect`], where a span of no stated kind counts as the host's unless `detect`.
pub fn inspect_if(detect: bool, span: Span) -> Result<Span> {
    let assumed = !detect && span.kind() == MemoryKind::Unstated;
    inspect(if assumed { span.with_kind(MemoryKind::Host) } else { span })
}

/// Whether a span on a GPU may be given to a NIC. Managed pages move.
pub fn stays_put(span: Span) -> bool {
    Allocation::of(span.address() as u64).is_ok_and(|it| it.allocator != Allocator::Managed)
}

impl Allocation {
    /// The allocation at `address`, or an error that says it is not on a GPU.
    pub fn of(address: u64) -> Result<Self> {
        match Pointer::of(address)? {
            Pointer::Device(allocation) => Ok(allocation),
            _ => Err(not_on_gpu(address)),
        }
    }

    fn describe(address: u64, managed: bool) -> Result<Self> {
        let (mut owner, mut pool): (CUcontext, sys::CUmemoryPool) = (null_mut(), null_mut());
        let (mut base, mut length, mut id, mut ordinal) = (0u64, 0usize, 0u64, 0i32);
        let (mut chunk, mut chunk_length, mut synchronous) = (0u64, 0usize, 0u32);
        let mut handles = 0u64;
        // SAFETY: each place has the type that the driver documents for its attribute.
        let answered = unsafe {
            ask(
                address,
                [
                    (CU_POINTER_ATTRIBUTE_CONTEXT, place(&mut owner)),
                    (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, place(&mut pool)),
                    (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, place(&mut base)),
                    (CU_POINTER_ATTRIBUTE_RANGE_SIZE, place(&mut length)),
                    (CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, place(&mut chunk)),
                    (CU_POINTER_ATTRIBUTE_MAPPING_SIZE, place(&mut chunk_length)),
                    (CU_POINTER_ATTRIBUTE_BUFFER_ID, place(&mut id)),
                    (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, place(&mut ordinal)),
                    (CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, place(&mut synchronous)),
                    (CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, place(&mut handles)),
                ],
            )
        };
        if !answered {
            return Err(not_on_gpu(address));
        }
        let allocator = match () {
            () if managed => Allocator::Managed,
            () if !pool.is_null() => Allocator::Pool,
            () if owner.is_null() => Allocator::Virtual,
            () => Allocator::Plain,
        };
        if allocator == Allocator::Virtual {
            // Its range is the whole reservation, which may have holes.
            (base, length) = (chunk, chunk_length);
        }
        // SAFETY: a context outlives its allocations.
        let owner = (!owner.is_null()).then(|| unsafe { Context::from_raw(owner) });
        let (gpu, synchronous) = (Gpu::get(ordinal.max(0))?, synchronous != 0);
        let exportable = handles & u64::from(crate::memory::DESCRIPTOR.0) != 0;
        Ok(Self { allocator, base, length, id, gpu, owner, synchronous, exportable })
    }

    /// Each allocation or chunk that `span` touches, in order. The last is an error if the span
    /// leaves GPU memory.
    pub fn under(span: Span) -> impl Iterator<Item = Result<Self>> {
        let (start, length) = (span.address() as u64, span.len());
        let end = start.saturating_add(length as u64);
        let overrun = move || {
            let why =
                format_args!("{length} bytes at {start:#x} pass the end of their GPU allocation");
            Error::new(ErrorKind::Invalid, why)
        };
        let is_chunk = |it: &Self| it.allocator == Allocator::Virtual;
        std::iter::successors(Some(Self::of(start)), move |last| {
            let last = last.as_ref().ok().filter(|last| last.end() < end)?;
            let next = Self::of(last.end()).ok().filter(|next| is_chunk(last) && is_chunk(next));
            Some(next.ok_or_else(overrun))
        })
    }

    /// The address just past it.
    pub fn end(&self) -> u64 {
        self.base + self.length as u64
    }

    /// A context that can copy it: its own, else this thread's if on its GPU, else the primary.
    pub fn context(&self) -> Result<Context> {
        if let Some(owner) = self.owner {
            return Ok(owner);
        }
        match Context::current()? {
            Some(current) if current.gpu()?.ordinal == self.gpu.ordinal => Ok(current),
            _ => Context::primary(self.gpu),
        }
    }

    /// [`Allocation::context`] of the memory at `address`, with fewer questions where it has one.
    pub(crate) fn context_at(address: u64) -> Result<Context> {
        let mut owner: CUcontext = null_mut();
        // SAFETY: the attribute is a handle, of a context that outlives its allocations.
        unsafe {
            match ask(address, [(CU_POINTER_ATTRIBUTE_CONTEXT, place(&mut owner))])
                && !owner.is_null()
            {
                true => Ok(Context::from_raw(owner)),
                false => Self::of(address)?.context(),
            }
        }
    }

    /// Sets `SYNC_MEMOPS`, so that the program's `cudaMemcpy` into it has landed when that returns.
    /// The driver asks this for memory that is read from outside its streams, and offers it only on
    /// plain allocations.
    pub fn make_synchronous(&self) -> Result<()> {
        if self.synchronous || self.allocator != Allocator::Plain {
            return Ok(());
        }
        let (_entered, mut on) = (self.context()?.enter()?, 1u32);
        let attribute = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        // SAFETY: the attribute is 32 bits wide.
        unsafe { cu!(cuPointerSetAttribute(place(&mut on), attribute, self.base)) }
    }

    /// A dma-buf for a NIC. `address` and `length` are multiples of the host's page size.
    pub fn dma_buf(&self, address: u64, length: usize) -> Result<OwnedFd> {
        let (_entered, mut number) = (self.context()?.enter()?, -1);
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: it writes one descriptor, which is then ours.
        unsafe {
            cu!(cuMemGetHandleForAddressRange(place(&mut number), address, length, kind, 0))?;
            Ok(adopt(number))
        }
    }
}

/// Owns a descriptor that the driver made, and keeps it from crossing an `exec`.
///
/// # Safety
/// Nothing else owns it.
pub(crate) unsafe fn adopt(number: i32) -> OwnedFd {
    // SAFETY: the caller's promise.
    unsafe {
        libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
        OwnedFd::from_raw_fd(number)
    }
}

fn not_on_gpu(address: u64) -> Error {
    let why = format_args!("the address {address:#x} is not in GPU memory");
    Error::new(ErrorKind::Invalid, why)
}
