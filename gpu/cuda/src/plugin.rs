//! What backends may ask about GPU memory. They ask [`halyard_hal::gpu`], which asks this.

use std::ffi::c_int;
use std::os::fd::IntoRawFd;

use halyard_hal::gpu::{self, GpuMemory, Services};
use halyard_hal::plugin::Fault;

use crate::{Allocation, Allocator, program_has_cuda};

/// Makes this crate the one that answers. It loads nothing.
pub fn serve() {
    gpu::install(&Services { inspect, dma_buf });
}

extern "C" fn inspect(address: u64, memory: &mut GpuMemory) -> bool {
    let found = program_has_cuda().then(|| Allocation::of(address).ok()).flatten();
    // Managed pages move, so a NIC cannot be given them.
    let Some(found) = found.filter(|found| found.allocator != Allocator::Managed) else {
        return false;
    };
    *memory = GpuMemory::new(found.base, found.length, found.id, &found.gpu.pci_address);
    found.make_synchronous().is_ok()
}

extern "C" fn dma_buf(address: u64, length: usize, fault: &mut Fault) -> c_int {
    // Rounding down to a page may have left a small allocation, and rounding up may have too.
    let inside = [address, address + length.saturating_sub(1) as u64].map(Allocation::of);
    let [first, last] = inside;
    match first.or(last).and_then(|allocation| allocation.dma_buf(address, length)) {
        Ok(descriptor) => descriptor.into_raw_fd(),
        Err(error) => {
            *fault = error.into();
            -1
        }
    }
}
