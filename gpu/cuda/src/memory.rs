//! Memory that Halyard allocates or pins. Dropping any of it only [`defer`]s the release.

use halyard_hal::{Error, ErrorKind, Pages, Result};
use memmap2::Advice;

use crate::sys::{self, CUmemGenericAllocationHandle};
use crate::{Context, Stream, cu, defer};

/// The only kind of handle by which processes share virtual memory here.
pub(crate) const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Memory on a GPU, not initialised.
#[derive(Debug)]
pub struct DeviceMemory {
    context: Context,
    address: u64,
    length: usize,
    is_virtual: bool,
}

fn location(context: Context) -> Result<sys::CUmemLocation> {
    let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    Ok(sys::CUmemLocation { type_, id: context.gpu()?.ordinal })
}

impl DeviceMemory {
    /// As `cudaMalloc` makes it.
    pub fn new(context: Context, length: usize) -> Result<Self> {
        let (_entered, mut address) = (context.enter()?, 0);
        // SAFETY: it writes one address.
        unsafe { cu!(cuMemAlloc_v2(&mut address, length.max(1))) }?;
        Ok(Self { context, address, length, is_virtual: false })
    }

    /// Maps a chunk for the GPU of `context`, which is current.
    ///
    /// # Safety
    /// The handle is the caller's to release, which this does.
    pub(crate) unsafe fn map(
        context: Context,
        handle: CUmemGenericAllocationHandle,
        length: usize,
    ) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the range is ours once reserved, and the mapping keeps the chunk alive.
        unsafe {
            let mapped = cu!(cuMemAddressReserve(&mut address, length, 0, 0, 0)).and_then(|()| {
                cu!(cuMemMap(address, length, 0, handle, 0))
                    .inspect_err(|_| _ = cu!(cuMemAddressFree(address, length)))
            });
            _ = cu!(cuMemRelease(handle));
            mapped?;
        }
        let memory = Self { context, address, length, is_virtual: true };
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(context)?, flags };
        // SAFETY: it reads one description.
        unsafe { cu!(cuMemSetAccess(address, length, &access, 1)) }?;
        Ok(memory)
    }

    /// The first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The context that it was made in.
    pub fn context(&self) -> Context {
        self.context
    }

    /// Copies `bytes` to `offset`, and waits for that.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.locate(offset, bytes.len())?;
        // SAFETY: both ranges are valid until the copy ends.
        unsafe { Stream::new(self.context)?.copy_now(to, bytes.as_ptr() as u64, bytes.len()) }
    }

    /// Fills `bytes` from `offset`, and waits for that.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.locate(offset, bytes.len())?;
        // SAFETY: both ranges are valid until the copy ends.
        unsafe { Stream::new(self.context)?.copy_now(bytes.as_mut_ptr() as u64, from, bytes.len()) }
    }

    fn locate(&self, offset: usize, length: usize) -> Result<u64> {
        if offset.checked_add(length).is_some_and(|end| end <= self.length) {
            return Ok(self.address + offset as u64);
        }
        let why = format_args!("{length} bytes at {offset} do not fit in {}", self.length);
        Err(Error::new(ErrorKind::Invalid, why))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let Self { address, length, is_virtual, .. } = *self;
        // SAFETY: the memory was ours.
        defer(self.context, move || unsafe {
            if !is_virtual {
                return cu!(cuMemFree_v2(address));
            }
            cu!(cuMemUnmap(address, length))?;
            cu!(cuMemAddressFree(address, length))
        });
    }
}

/// Host memory of someone else's, pinned and mapped for every context.
pub struct Pinned {
    context: Context,
    address: u64,
    device_address: u64,
    owner: Option<Box<dyn Send + Sync>>,
}

impl Pinned {
    /// Pins `length` bytes. `flags` are added to `cuMemHostRegister`'s, as for a NIC's doorbell page.
    ///
    /// # Safety
    /// The memory stays mapped until `owner` is dropped, which happens once it is unpinned.
    pub unsafe fn new(
        context: Context,
        address: *mut u8,
        length: usize,
        flags: u32,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = flags | sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller's promise.
        unsafe { cu!(cuMemHostRegister_v2(address.cast(), length, flags)) }?;
        let owner: Option<Box<dyn Send + Sync>> = Some(Box::new(owner));
        let mut this = Self { context, address: address as u64, device_address: 0, owner };
        // SAFETY: it writes one address.
        unsafe { cu!(cuMemHostGetDevicePointer_v2(&mut this.device_address, address.cast(), 0)) }?;
        Ok(this)
    }

    /// The first byte, for the CPU.
    pub fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// The first byte, for a kernel.
    pub fn device_address(&self) -> u64 {
        self.device_address
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let (address, owner) = (self.address, self.owner.take());
        defer(self.context, move || {
            let _owner = owner;
            // SAFETY: the registration was ours.
            unsafe { cu!(cuMemHostUnregister(address as *mut _)) }
        });
    }
}

/// Zeroed host memory of its own, pinned and mapped for every context.
///
/// It is not the driver's, so the CPU may go on using it if the program destroys the context.
pub struct HostMemory(Pinned);

impl HostMemory {
    /// At least `length` bytes, on a page boundary.
    pub fn new(context: Context, length: usize) -> Result<Self> {
        let length = length.max(1);
        let pages = Pages::new(length)?;
        _ = pages.advise(Advice::HugePage);
        // SAFETY: the pages are their own owner.
        unsafe { Pinned::new(context, pages.as_mut_ptr(), length, 0, pages) }.map(Self)
    }
}

impl std::ops::Deref for HostMemory {
    type Target = Pinned;

    fn deref(&self) -> &Pinned {
        &self.0
    }
}
