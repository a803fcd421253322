//! What kind of memory an address is in.
//!
//! Nothing reports a free, so an answer holds only while the program keeps the memory. Whoever
//! keeps one for longer compares [`Allocation::id`].

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

use halyard_hal::Result;

use crate::sys::CUpointer_attribute::*;
use crate::sys::{self, CUcontext, CUmemorytype, CUpointer_attribute, CUresult};
use crate::{Context, Gpu, cu};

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
        Ok(Self { allocator, base, length, id, gpu, owner, synchronous })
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

fn not_on_gpu(address: u64) -> halyard_hal::Error {
    let why = format_args!("the address {address:#x} is not in GPU memory");
    halyard_hal::Error::new(halyard_hal::ErrorKind::Invalid, why)
}
