//! What a backend may ask about GPU memory. A plugin never loads CUDA: its host answers.

use std::ffi::{CStr, c_int};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::OnceLock;

use crate::plugin::Fault;
use crate::{Error, ErrorKind, Result};

/// An allocation on a GPU. For virtual memory it is one chunk, and a buffer may run into the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct GpuMemory {
    /// Its first address.
    pub base: u64,
    /// Its length in bytes.
    pub length: usize,
    /// No other allocation of this process has had it. Nothing reports a free, so a cache compares it.
    pub buffer_id: u64,
    pci_address: [u8; 32],
}

impl GpuMemory {
    /// Describes an allocation.
    pub fn new(base: u64, length: usize, buffer_id: u64, gpu: &str) -> Self {
        let mut pci_address = [0; 32];
        pci_address[..31].iter_mut().zip(gpu.bytes()).for_each(|(to, from)| *to = from);
        Self { base, length, buffer_id, pci_address }
    }

    /// The GPU's address as sysfs spells it: `0000:3b:00.0`.
    pub fn pci_address(&self) -> &str {
        CStr::from_bytes_until_nul(&self.pci_address)
            .ok()
            .and_then(|it| it.to_str().ok())
            .unwrap_or("")
    }
}

/// The host's answers.
#[derive(Debug)]
#[repr(C)]
pub struct Services {
    /// [`inspect`]; `false` for none.
    pub inspect: extern "C" fn(u64, &mut GpuMemory) -> bool,
    /// [`dma_buf`]; -1 if it has filled the fault.
    pub dma_buf: extern "C" fn(u64, usize, &mut Fault) -> c_int,
}

static SERVICES: OnceLock<&'static Services> = OnceLock::new();

/// Says who answers from now on. The first call wins.
pub fn install(services: &'static Services) {
    SERVICES.get_or_init(|| services);
}

pub(crate) fn services() -> Option<&'static Services> {
    SERVICES.get().copied()
}

/// The GPU memory at `address`, made ready for a NIC's use. Host and managed memory give `None`.
pub fn inspect(address: u64) -> Option<GpuMemory> {
    let mut memory = GpuMemory::default();
    (services()?.inspect)(address, &mut memory).then_some(memory)
}

/// A dma-buf whose offset 0 is `address`. That and `length` are multiples of the host's page size.
pub fn dma_buf(address: u64, length: usize) -> Result<OwnedFd> {
    let absent = || Error::new(ErrorKind::Unsupported, "this host offers its plugins no CUDA");
    let mut fault = Fault::BLANK;
    match (services().ok_or_else(absent)?.dma_buf)(address, length, &mut fault) {
        ..0 => Err((&fault).into()),
        // SAFETY: the host has given the descriptor away.
        number => Ok(unsafe { OwnedFd::from_raw_fd(number) }),
    }
}
