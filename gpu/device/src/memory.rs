//! Memory that kernels can address: a rank's own, and its peers' as mapped here.

use std::sync::Arc;

use halyard::one_sided::{Domain, Key, Options, Region};
use halyard::raw::{MemoryKind, Span};
use halyard::{Error, ErrorKind, Peer, Result};
use halyard_hal::Pages;

use crate::gpu::{Allocation, Gpu};

/// A run of bytes in this process's address space, which the processor may not be able to touch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub address: u64,
    pub length: usize,
    pub in_gpu: bool,
}

impl Extent {
    pub fn in_host(address: *mut u8, length: usize) -> Self {
        Self { address: address as u64, length, in_gpu: false }
    }

    #[inline]
    pub fn part(&self, offset: usize, length: usize) -> Option<Self> {
        let fits = offset <= self.length && length <= self.length - offset;
        fits.then(|| Self { address: self.address + offset as u64, length, ..*self })
    }

    #[inline]
    pub fn pointer(&self) -> *mut u8 {
        self.address as *mut u8
    }

    pub fn span(&self) -> Span {
        let span = Span::new(self.pointer(), self.length);
        if self.in_gpu { span } else { span.with_kind(MemoryKind::Host) }
    }
}

/// Zeroed host memory that this rank's kernels and copy engines can use.
pub struct Pinned(Shown<Pages>);

impl Pinned {
    pub fn new(gpu: Option<&Arc<Gpu>>, length: usize) -> Result<Self> {
        let map = Pages::new(length)?;
        Shown::new(gpu, Extent::in_host(map.as_mut_ptr(), length), map).map(Self)
    }

    pub fn pointer(&self) -> *mut u8 {
        self.0.owner.as_mut_ptr()
    }
}

/// The owner of some host memory, which is pinned if there is a GPU.
pub struct Shown<T> {
    owner: Arc<T>,
    _pin: Option<halyard_cuda::Pinned>,
}

impl<T: Send + Sync + 'static> Shown<T> {
    /// `owner` keeps `memory` mapped.
    fn new(gpu: Option<&Arc<Gpu>>, memory: Extent, owner: T) -> Result<Self> {
        let owner = Arc::new(owner);
        // SAFETY: as stated.
        let pin = |gpu: &Arc<Gpu>| unsafe {
            halyard_cuda::Pinned::new(
                gpu.context,
                memory.pointer(),
                memory.length,
                0,
                owner.clone(),
            )
        };
        let pin = gpu.map(pin).transpose()?;
        if pin.as_ref().is_some_and(|pin| pin.device_address() != memory.address) {
            let message = "this GPU cannot address pinned memory as the host does";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(Self { owner, _pin: pin })
    }
}

/// A rank's part of a window.
pub enum Owned {
    Gpu(Arc<Allocation>),
    Host(Shown<Region>),
}

impl Owned {
    /// Zeroes. They are in host memory unless `in_gpu` and there is one.
    pub fn new(gpu: Option<&Arc<Gpu>>, domain: &Domain, size: usize, in_gpu: bool) -> Result<Self> {
        if let Some(gpu) = gpu.filter(|_| in_gpu) {
            return gpu.allocate(size).map(Self::Gpu);
        }
        let region = domain.allocate(size, Options::default())?;
        Shown::new(gpu, Extent::in_host(region.span().address(), size), region).map(Self::Host)
    }

    pub fn extent(&self, length: usize) -> Extent {
        match self {
            Self::Gpu(memory) => Extent { address: memory.address(), length, in_gpu: true },
            Self::Host(region) => Extent::in_host(region.owner.span().address(), length),
        }
    }

    /// What another rank of this machine needs to map it.
    pub fn export(&self) -> Vec<u8> {
        match self {
            Self::Gpu(memory) => memory.export(),
            Self::Host(region) => region.owner.key().pack().to_vec(),
        }
    }

    /// Maps the part that `peer` exported, which is in the same kind of memory as this one.
    pub fn map_like(
        &self,
        gpu: Option<&Arc<Gpu>>,
        domain: &Domain,
        peer: Peer,
        exported: &[u8],
        size: usize,
    ) -> Result<(Mapping, u64)> {
        if let (Self::Gpu(_), Some(gpu)) = (self, gpu) {
            let import = gpu.import(exported, size)?;
            let address = import.address();
            return Ok((Box::new(import), address));
        }
        let remote = domain.context().attach(peer, &Key::unpack(exported)?)?;
        let message = "mapping host memory needs the shm backend and HALYARD_ONE_SIDED_MAP";
        let start = remote.pointer().filter(|_| remote.key().length() >= size as u64);
        let start = start.ok_or_else(|| Error::new(ErrorKind::Unsupported, message))?.as_ptr();
        Ok((Box::new(Shown::new(gpu, Extent::in_host(start, size), remote)?), start as u64))
    }
}

/// Keeps a peer's part of a window mapped.
pub type Mapping = Box<dyn Send>;

/// Copies between any two kinds of memory, and waits for that but not for kernels.
///
/// # Safety
/// Both ranges are valid, and only `gpu`'s are not the host's.
pub unsafe fn copy(
    gpu: Option<&Arc<Gpu>>,
    to: *mut u8,
    from: *const u8,
    length: usize,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match gpu {
            Some(gpu) => gpu.copy(to, from, length)?,
            None => to.copy_from_nonoverlapping(from, length),
        }
    }
    Ok(())
}
