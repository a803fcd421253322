//! Memory of the plugin's own, on the host or on the GPU, and how firmware is given it.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use halyard_hal::plugin::queues::{Gpu, LentGpu, Owner};
use halyard_hal::{MemoryKind, Pages, Result, Span, cpu};
use halyard_rdma::Owned;
use halyard_rdma::sys::ibv_access_flags;
use zerocopy::IntoBytes;

use crate::adapter::Adapter;
use crate::formats::direct::*;

/// A NIC pins GPU memory in these units.
const GPU_PAGE: usize = 64 << 10;

/// Something that kernels reach at `address`, until this is dropped.
pub struct Loan {
    gpu: LentGpu,
    pub address: u64,
}

impl Loan {
    /// # Safety
    /// `owner` keeps the bytes mapped.
    pub unsafe fn map(
        gpu: LentGpu,
        start: *mut u8,
        length: usize,
        registers: bool,
        owner: &Arc<impl Send + Sync + 'static>,
    ) -> Result<Self> {
        let owner = Owner::new(owner.clone());
        // SAFETY: the caller's promise.
        Ok(Self { gpu, address: unsafe { gpu.map(start as u64, length, registers, owner) }? })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.gpu.release(self.address);
    }
}

/// Whole pages, which a NIC or a kernel may write at any time. Those on the host start as zeroes.
pub struct Buffer {
    address: u64,
    length: usize,
    loan: Option<Loan>,
    host: Option<Arc<Pages>>,
}

impl Buffer {
    /// It is on the host unless it is wanted `in_gpu` and there is one.
    pub fn new(gpu: Option<LentGpu>, in_gpu: bool, length: usize) -> Result<Self> {
        if let Some(gpu) = gpu.filter(|_| in_gpu) {
            let length = length.next_multiple_of(GPU_PAGE);
            let loan = Loan { gpu, address: gpu.allocate(length + GPU_PAGE)? };
            let address = loan.address.next_multiple_of(GPU_PAGE as u64);
            return Ok(Self { address, length, loan: Some(loan), host: None });
        }
        let length = length.next_multiple_of(cpu::page_size());
        let map = Arc::new(Pages::new(length)?);
        // SAFETY: they are the map's bytes.
        let loan = gpu.map(|gpu| unsafe { Loan::map(gpu, map.as_mut_ptr(), length, false, &map) });
        Ok(Self { address: map.as_ptr() as u64, length, loan: loan.transpose()?, host: Some(map) })
    }

    /// Where a NIC finds `offset`, and the CPU too if the buffer is on the host.
    #[inline]
    pub fn at(&self, offset: usize) -> u64 {
        self.address + offset as u64
    }

    /// Where kernels find it.
    pub fn for_kernels(&self, offset: usize) -> u64 {
        let mapped = self.loan.as_ref().filter(|_| self.host.is_some());
        mapped.map_or(self.address, |loan| loan.address) + offset as u64
    }

    pub fn span(&self) -> Span {
        let kind = if self.host.is_some() { MemoryKind::Host } else { MemoryKind::Cuda };
        Span::new(self.address as *const u8, self.length).with_kind(kind)
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.copy(offset + bytes.len(), self.at(offset), bytes.as_ptr() as u64, bytes.len())
    }

    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.copy(offset + bytes.len(), bytes.as_mut_ptr() as u64, self.at(offset), bytes.len())
    }

    /// An aligned word in one piece. Later reads see what the NIC wrote before it.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<[u8; 8]> {
        let mut word = 0u64;
        self.read(offset, word.as_mut_bytes())?;
        cpu::device_read_barrier();
        Ok(word.to_ne_bytes())
    }

    /// An aligned word in one piece. The NIC sees it after all that was written before.
    #[inline]
    pub fn store(&self, offset: usize, word: [u8; 8]) -> Result<()> {
        cpu::device_barrier();
        self.write(offset, u64::from_ne_bytes(word).as_bytes())
    }

    #[inline]
    fn copy(&self, end: usize, to: u64, from: u64, length: usize) -> Result<()> {
        assert!(end <= self.length);
        // SAFETY: one range is a slice, and the other is within the buffer.
        unsafe {
            match (&self.host, &self.loan) {
                (None, Some(loan)) => loan.gpu.copy(to, from, length)?,
                _ if length == 8 && (to | from).is_multiple_of(8) => {
                    (to as *mut u64).write_volatile((from as *const u64).read_volatile());
                }
                _ => cpu::copy(from as *const u8, to as *mut u8, length),
            }
        }
        Ok(())
    }
}

/// A buffer that firmware commands can name. It must not outlive its adapter.
pub struct Umem {
    _registration: Owned<mlx5dv_devx_umem>,
    pub number: u32,
    /// How the driver reaches it.
    pub way: &'static str,
    pub buffer: Buffer,
}

impl Umem {
    pub fn new(adapter: &Adapter, buffer: Buffer) -> Result<Self> {
        let (direct, context) = (adapter.direct, adapter.nic.context());
        let (address, size) = (buffer.address, buffer.length);
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        let by_dma_buf = || {
            halyard_hal::gpu::inspect(address)?;
            let file = halyard_hal::gpu::dma_buf(address, size).ok()?;
            let mut wish = mlx5dv_devx_umem_in {
                addr: 0,
                size,
                access,
                pgsz_bitmap: !(cpu::page_size() as u64 - 1),
                comp_mask: MLX5DV_UMEM_MASK_DMABUF,
                dmabuf_fd: file.as_raw_fd(),
            };
            // SAFETY: the context is open, and the driver takes its own hold on the file.
            let made = unsafe { direct.mlx5dv_devx_umem_reg_ex?(context, &mut wish) };
            (!made.is_null()).then_some((made, "GPU memory, by dma-buf"))
        };
        let (way, action) = match buffer.host {
            Some(_) => ("host memory", "give the NIC host memory for its queues"),
            None => (
                "GPU memory, as peer memory",
                "give the NIC GPU memory, by dma-buf or by the nvidia_peermem module",
            ),
        };
        // SAFETY: the context is open, and the registration drops before the buffer.
        unsafe {
            let plainly =
                || ((direct.mlx5dv_devx_umem_reg)(context, address as _, size, access), way);
            let (made, way) =
                buffer.host.is_none().then(by_dma_buf).flatten().unwrap_or_else(plainly);
            let _registration = Owned::new(made, direct.mlx5dv_devx_umem_dereg, action)?;
            Ok(Self { _registration, number: (*made).umem_id, way, buffer })
        }
    }
}
