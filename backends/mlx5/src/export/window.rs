//! A window's registrations, one for each chunk and NIC, and the table of all ranks' keys to it.

use halyard_hal::{MemoryKind, Result, Rights, Span};
use halyard_rdma::Memory;
use zerocopy::{FromBytes, IntoBytes};

use super::image::Image;
use super::plan::Plan;
use crate::buffer::Buffer;
use crate::formats::kernels::Key;

pub struct Window {
    _memory: Vec<Memory>,
    /// By chunk, rank and NIC.
    keys: Vec<Key>,
    /// Kernels' copy, if there are several chunks.
    copy: Option<Buffer>,
}

impl Window {
    /// Also returns what peers need.
    ///
    /// # Safety
    /// The memory stays valid until the window is dropped.
    pub unsafe fn new(plan: &Plan, span: Span) -> Result<(Self, Vec<u8>)> {
        let (chunk, mut memory, mut own) = (plan.settings.mlx5_chunk, Vec::new(), Vec::new());
        for piece in (0..span.len()).step_by(chunk).map(|offset| span.part(offset, chunk)) {
            for adapter in &plan.adapters {
                // SAFETY: the caller's promise.
                let registered = unsafe { adapter.nic.register(piece, Rights::all()) }?;
                own.push(Key {
                    address: piece.address() as u64 | u64::from(span.kind() == MemoryKind::Host),
                    remote: registered.remote_key().into(),
                    local: registered.local_key().into(),
                });
                memory.push(registered);
            }
        }
        let keys = vec![Key::default(); own.len() * plan.job.ranks];
        let copy =
            (span.len() > chunk).then(|| Buffer::new(plan.gpu, true, size_of_val(&keys[..])));
        let mut this = Self { _memory: memory, keys, copy: copy.transpose()? };
        this.learn(plan, plan.job.rank, own.as_bytes())?;
        Ok((this, own.as_bytes().into()))
    }

    /// Takes what `new` returned on `rank`.
    pub fn learn(&mut self, plan: &Plan, rank: usize, bytes: &[u8]) -> Result<()> {
        let (nics, ranks) = (plan.adapters.len(), plan.job.ranks);
        if rank >= ranks || bytes.len() * ranks != size_of_val(&self.keys[..]) {
            return Err(super::malformed(rank));
        }
        let places = self.keys.chunks_mut(nics).skip(rank).step_by(ranks).flatten();
        for (place, bytes) in places.zip(bytes.chunks(size_of::<Key>())) {
            *place = Key::read_from_bytes(bytes).map_err(|_| super::malformed(rank))?;
        }
        Ok(())
    }

    pub fn publish(&self, image: &mut Image, index: usize) -> Result<()> {
        self.copy.iter().try_for_each(|copy| copy.write(0, self.keys.as_bytes()))?;
        image.set_keys(index, &self.keys, self.copy.as_ref().map_or(0, |copy| copy.for_kernels(0)))
    }
}
