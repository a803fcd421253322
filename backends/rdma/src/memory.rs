//! One registration with one device.

use std::ffi::{c_int, c_uint};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use halyard_config::{debug, format_size};
use halyard_hal::{ErrorKind, Result, Rights, cpu, gpu};
use rdma_sys::{ibv_access_flags as Access, ibv_mr, ibv_pd};

use crate::Owned;
use crate::library::unsupported;
use crate::nic::Domain;

/// Pinned pages, and the keys by which a device reaches them at their own addresses.
pub(crate) struct Pinned {
    _region: Owned<ibv_mr>,
    pub domain: Arc<Domain>,
    pub range: Range<usize>,
    pub local_key: u32,
    pub remote_key: u32,
    pub rights: Rights,
    pub writable: bool,
    pub is_dma_buf: bool,
}

impl Pinned {
    /// Pins `range` for writing, or if it need not be `written` and cannot be, for reading.
    pub fn new(
        domain: &Arc<Domain>,
        range: Range<usize>,
        rights: Rights,
        written: bool,
    ) -> Result<Self> {
        Self::with_access(domain, range.clone(), rights, true).or_else(|error| match error.kind() {
            ErrorKind::System if !written => Self::with_access(domain, range, rights, false),
            _ => Err(error),
        })
    }

    /// Pins `range` of a GPU's memory, as a dma-buf or else through the driver's peer memory.
    pub fn on_gpu(domain: &Arc<Domain>, range: Range<usize>, rights: Rights) -> Result<Self> {
        Self::by_dma_buf(domain, range.clone(), rights).or_else(|first| {
            debug!("trying peer memory: {first}");
            Self::with_access(domain, range, rights, true).map_err(|second| {
                unsupported(format_args!(
                    "GPUDirect RDMA needs dma-buf ({first}) or the module nvidia-peermem ({second})"
                ))
            })
        })
    }

    fn by_dma_buf(domain: &Arc<Domain>, range: Range<usize>, rights: Rights) -> Result<Self> {
        let too_old = || unsupported("this libibverbs cannot register one");
        let register = domain.verbs.ibv_reg_dmabuf_mr.ok_or_else(too_old)?;
        let (pages, start, length) = (pages_of(&range), range.start as u64, range.len());
        // The registration keeps the buffer, so the descriptor may close.
        let buffer = gpu::dma_buf(pages.start as u64, pages.len())?;
        let (offset, buffer) = (start - pages.start as u64, buffer.as_raw_fd());
        // SAFETY: the kernel checks the range.
        let make = |domain, access| unsafe {
            register(domain, offset, length, start, buffer, access as c_int)
        };
        Ok(Self { is_dma_buf: true, ..Self::make(domain, range, rights, true, make)? })
    }

    fn with_access(
        domain: &Arc<Domain>,
        range: Range<usize>,
        rights: Rights,
        writable: bool,
    ) -> Result<Self> {
        let (register, start, length) = (domain.verbs.ibv_reg_mr_iova2, range.start, range.len());
        // SAFETY: the kernel checks the range.
        let make =
            |domain, access| unsafe { register(domain, start as _, length, start as _, access) };
        Self::make(domain, range, rights, writable, make)
    }

    /// `make` returns null, or a new registration in the domain that it is given.
    fn make(
        domain: &Arc<Domain>,
        range: Range<usize>,
        rights: Rights,
        writable: bool,
        make: impl FnOnce(*mut ibv_pd, c_uint) -> *mut ibv_mr,
    ) -> Result<Self> {
        let wishes = [
            (writable, Access::IBV_ACCESS_LOCAL_WRITE),
            (rights.contains(Rights::READ), Access::IBV_ACCESS_REMOTE_READ),
            (rights.contains(Rights::WRITE), Access::IBV_ACCESS_REMOTE_WRITE),
            (rights.contains(Rights::ATOMIC), Access::IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let access = wishes.iter().filter(|wish| wish.0).fold(0, |all, wish| all | wish.1.0);
        let action = format!("register {} with {}", format_size(range.len()), domain.name);
        let made = make(domain.protection.as_ptr(), access);
        // SAFETY: it is new or null, and `domain` outlives it.
        let (_region, local_key, remote_key) = unsafe {
            (Owned::new(made, domain.verbs.ibv_dereg_mr, &action)?, (*made).lkey, (*made).rkey)
        };
        let (domain, is_dma_buf) = (domain.clone(), false);
        Ok(Self { _region, domain, range, local_key, remote_key, rights, writable, is_dma_buf })
    }
}

/// The whole pages that hold `range`.
pub(crate) fn pages_of(range: &Range<usize>) -> Range<usize> {
    let page = cpu::page_size();
    range.start / page * page..range.end.next_multiple_of(page)
}
