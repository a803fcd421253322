//! Sharing GPU memory between the processes of one machine.
//!
//! A plain allocation is named by a handle of bytes, and a chunk of virtual memory by a descriptor.
//! An import keeps the memory alive after its owner has freed it.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use halyard_hal::{Error, ErrorKind, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::driver::unsupported;
use crate::memory::DESCRIPTOR;
use crate::pointer::adopt;
use crate::{Allocation, Allocator, Context, DeviceMemory, Gpu, Uuid, cu, defer, sys};

/// What another process needs to import an allocation. It travels as its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Ticket {
    /// The allocation's first address in its owner.
    pub base: u64,
    /// Its length in bytes.
    pub length: u64,
    /// Its [`Allocation::id`] in its owner.
    pub id: u64,
    /// Where it is.
    pub gpu: Uuid,
    /// All zero for virtual memory.
    handle: [u8; 64],
}

impl Ticket {
    pub(crate) fn new(allocation: &Allocation) -> Result<Self> {
        let Allocation { base, id, length, gpu, .. } = *allocation;
        let mut legacy = sys::CUipcMemHandle { reserved: [0; 64] };
        match allocation.allocator {
            Allocator::Plain => {
                let _entered = allocation.context()?.enter()?;
                // SAFETY: it writes one handle.
                unsafe { cu!(cuIpcGetMemHandle(&mut legacy, base)) }
            }
            Allocator::Virtual if allocation.exportable => Ok(()),
            Allocator::Virtual => Err(unsupported(
                "virtual memory is shared only if made with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
            )),
            Allocator::Pool => Err(unsupported("memory from cudaMallocAsync has no IPC handle")),
            Allocator::Managed => Err(unsupported("managed memory has no IPC handle")),
        }?;
        let handle = zerocopy::transmute!(legacy.reserved);
        Ok(Self { base, length: length as u64, id, gpu: gpu.uuid, handle })
    }

    /// Whether an import needs [`Export::descriptor`] too.
    pub fn needs_descriptor(&self) -> bool {
        self.handle == [0; 64]
    }
}

/// An allocation on offer.
#[derive(Debug)]
#[non_exhaustive]
pub struct Export {
    /// To be sent to the importer.
    pub ticket: Ticket,
    /// To be passed with it, for virtual memory. It keeps the memory alive while it is open.
    pub descriptor: Option<OwnedFd>,
}

impl Export {
    /// Offers `allocation`, or says why its kind cannot be shared.
    pub fn new(allocation: &Allocation) -> Result<Self> {
        let (ticket, _entered) = (Ticket::new(allocation)?, allocation.context()?.enter()?);
        let descriptor =
            ticket.needs_descriptor().then(|| export_chunk(ticket.base)).transpose()?;
        Ok(Self { ticket, descriptor })
    }
}

fn export_chunk(base: u64) -> Result<OwnedFd> {
    let (mut handle, mut number) = (0, -1);
    // SAFETY: each call writes one value. The handle is released, and the descriptor is ours.
    unsafe {
        cu!(cuMemRetainAllocationHandle(&mut handle, base as *mut _))?;
        let made =
            cu!(cuMemExportToShareableHandle((&raw mut number).cast(), handle, DESCRIPTOR, 0));
        _ = cu!(cuMemRelease(handle));
        made.map(|()| adopt(number))
    }
}

/// Another process's allocation, mapped in this one.
#[derive(Debug)]
pub struct Import {
    context: Context,
    address: u64,
    length: usize,
    /// The mapping, if it is of virtual memory.
    chunk: Option<DeviceMemory>,
}

impl Import {
    /// Maps the allocation for the GPU of `context`. A process cannot import its own plain ones.
    pub fn open(
        context: Context,
        ticket: &Ticket,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        let (_entered, ours) = (context.enter()?, context.gpu()?);
        // Of a GPU that this process cannot see, only the driver knows.
        if Gpu::find(ticket.gpu).is_some_and(|theirs| !ours.reaches(theirs)) {
            let (ours, theirs) = (ours.uuid, ticket.gpu);
            return Err(unsupported(format_args!("{ours} has no peer access to {theirs}")));
        }
        if !ticket.needs_descriptor() {
            let handle = sys::CUipcMemHandle { reserved: zerocopy::transmute!(ticket.handle) };
            let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            let mut address = 0;
            // SAFETY: it writes one address.
            unsafe { cu!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
            let mut import = Self { context, address, length: 0, chunk: None };
            // The driver's length, since the ticket's is only the peer's word.
            import.length = Allocation::of(address)?.end().saturating_sub(address) as usize;
            return Ok(import);
        }
        let missing = || Error::new(ErrorKind::Invalid, "virtual memory came with no descriptor");
        let number = descriptor.ok_or_else(missing)?.as_raw_fd() as usize;
        let (length, mut handle) = (ticket.length as usize, 0);
        // SAFETY: it writes one handle, which is then ours.
        let chunk = unsafe {
            cu!(cuMemImportFromShareableHandle(&mut handle, number as *mut _, DESCRIPTOR))?;
            DeviceMemory::map(context, handle, length)?
        };
        Ok(Self { context, address: chunk.address(), length, chunk: Some(chunk) })
    }

    /// Where the allocation's first byte is in this process.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn context(&self) -> Context {
        self.context
    }

    /// How many bytes are mapped there.
    pub fn length(&self) -> usize {
        self.length
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if self.chunk.is_none() {
            let address = self.address;
            // SAFETY: the mapping was ours.
            defer(self.context, move || unsafe { cu!(cuIpcCloseMemHandle(address)) });
        }
    }
}
