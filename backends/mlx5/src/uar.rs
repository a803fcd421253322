//! A user access region (UAR): the page of an adapter's registers that holds a doorbell.

use std::process;
use std::ptr::NonNull;
use std::sync::Arc;

use halyard_hal::{Result, cpu};

use crate::adapter::Adapter;
use crate::formats::direct::*;

pub struct Uar {
    raw: NonNull<mlx5dv_devx_uar>,
    /// How many bytes of it a GPU must map.
    pub length: usize,
    adapter: Arc<Adapter>,
    /// A forked child shares the kernel's object, and must not end it.
    process: u32,
}

// SAFETY: any thread may ring a doorbell, and nothing else changes.
unsafe impl Send for Uar {}
// SAFETY: as above.
unsafe impl Sync for Uar {}

impl Uar {
    /// The best kind that the driver gives. The plain uncached one is a single page for the whole
    /// process, which could be mapped `for_gpu` only once.
    pub fn new(adapter: &Arc<Adapter>, for_gpu: bool) -> Result<Arc<Self>> {
        let kinds = [
            Some((MLX5DV_UAR_ALLOC_TYPE_NC_DEDICATED, 8)),
            (!for_gpu).then_some((MLX5DV_UAR_ALLOC_TYPE_NC, 8)),
            Some((MLX5DV_UAR_ALLOC_TYPE_BF, adapter.can.register_bytes.max(8))),
        ];
        let allocate = |(kind, length)| {
            // SAFETY: the context is open.
            let raw =
                unsafe { (adapter.direct.mlx5dv_devx_alloc_uar)(adapter.nic.context(), kind) };
            let (raw, adapter) = (NonNull::new(raw)?, adapter.clone());
            Some(Arc::new(Self { raw, length, adapter, process: process::id() }))
        };
        let found = kinds.into_iter().flatten().find_map(allocate);
        found.ok_or_else(|| adapter.refusal("allocate a doorbell page"))
    }

    pub fn page(&self) -> u32 {
        // SAFETY: it lives until the drop.
        unsafe { self.raw.as_ref().page_id }
    }

    pub fn doorbell(&self) -> *mut u64 {
        // SAFETY: as above.
        unsafe { self.raw.as_ref().reg_addr }
    }

    /// What rings for the queue pair `number`, whose record has the count `end`.
    pub fn chime(number: u32, end: u16) -> u64 {
        (u64::from(end) << 40 | u64::from(number) << 8).to_be()
    }

    #[inline]
    pub fn ring(&self, chime: u64) {
        // The adapter answers by reading the record, which must be there by then.
        cpu::device_barrier();
        // SAFETY: the register is mapped, and takes one 8-byte store.
        unsafe { self.doorbell().write_volatile(chime) };
        // A write-combining page would hold the store back.
        cpu::device_barrier();
    }
}

impl Drop for Uar {
    fn drop(&mut self) {
        if self.process == process::id() {
            // SAFETY: whatever was made on it holds it, and so has gone.
            unsafe { (self.adapter.direct.mlx5dv_devx_free_uar)(self.raw.as_ptr()) }
        }
    }
}
