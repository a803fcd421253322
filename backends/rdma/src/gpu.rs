//! What a registration needs to know of GPU memory. The plugin's host answers, through CUDA.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use halyard_hal::gpu::{GpuMemory, inspect};
use halyard_hal::{MemoryKind, Result, Span};

use crate::library::unsupported;

/// The GPU allocation in which `span` starts, or `None` if it is the host's memory.
#[inline]
pub fn on_gpu(span: Span) -> Result<Option<GpuMemory>> {
    if span.kind() == MemoryKind::Host {
        return Ok(None);
    }
    match inspect(span.address().addr() as u64) {
        None if span.kind() == MemoryKind::Cuda => {
            Err(unsupported("a NIC cannot reach this kind of GPU memory"))
        }
        found => Ok(found),
    }
}

/// The allocations that hold a range. Memory that is freed and allocated again compares unequal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Allocations {
    pub range: Range<usize>,
    /// A hash of their buffer ids.
    identity: u64,
}

impl Allocations {
    /// Those that hold `range`, if all of it is on a GPU.
    pub fn around(range: &Range<usize>) -> Option<Self> {
        let (mut identity, mut start, mut end) = (DefaultHasher::new(), None, range.start);
        while end < range.end {
            let chunk = inspect(end as u64)?;
            identity.write_u64(chunk.buffer_id);
            start.get_or_insert(chunk.base as usize);
            end = Some(chunk.base as usize + chunk.length).filter(|&next| next > end)?;
        }
        Some(Self { range: start?..end, identity: identity.finish() })
    }

    pub fn are_live(&self) -> bool {
        Self::around(&self.range).as_ref() == Some(self)
    }
}
