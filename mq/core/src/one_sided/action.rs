//! What an operation does, apart from where and by which path.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use halyard_hal::{MemoryKind, Span, cpu};

use super::Rights;
use super::atomic::AnyAtomic;

/// An operation, with the local memory that it reads or writes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Put(Span),
    Get(Span),
    /// With the place for the earlier value, or null.
    Atomic(AnyAtomic, *mut u8),
}

// SAFETY: like a span it is only a description; each use of an address is `unsafe` by itself.
unsafe impl Send for Action {}

impl Action {
    /// How many of the target's bytes it touches.
    #[inline(always)]
    pub fn length(&self) -> usize {
        match self {
            Self::Put(span) | Self::Get(span) => span.len(),
            Self::Atomic(atomic, _) => atomic.width(),
        }
    }

    #[inline(always)]
    pub fn needs(&self) -> Rights {
        match self {
            Self::Put(_) => Rights::WRITE,
            Self::Get(_) => Rights::READ,
            Self::Atomic(..) => Rights::ATOMIC,
        }
    }

    /// False only if its local memory is surely the host's.
    #[inline(always)]
    pub fn may_be_on_gpu(&self) -> bool {
        matches!(*self, Self::Put(span) | Self::Get(span) if halyard_cuda::may_be_on_gpu(span))
    }

    /// Its local span, if that is known to be on a GPU.
    #[inline]
    pub fn on_gpu(&self) -> Option<Span> {
        match *self {
            Self::Put(span) | Self::Get(span) if span.kind() == MemoryKind::Cuda => Some(span),
            _ => None,
        }
    }

    /// Carries it out on `target`.
    ///
    /// # Safety
    /// A key admitted it at `target`, which is mapped, and its local memory is valid.
    #[inline(always)]
    pub unsafe fn apply(&self, target: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match *self {
                Self::Put(source) => store(source, target),
                Self::Get(into) => cpu::copy(target, into.address(), into.len()),
                Self::Atomic(atomic, result) => atomic.deliver(atomic.run(target), result),
            }
        }
    }
}

/// Stores an aligned word exactly once. A general copy stores some bytes twice, which would raise
/// a flag again after the target had seen and cleared it.
#[inline(always)]
unsafe fn store(source: Span, target: *mut u8) {
    let (from, length) = (source.address(), source.len());
    macro_rules! once {
        ($atomic:ty, $word:ty) => {
            <$atomic>::from_ptr(target.cast()).store(from.cast::<$word>().read_unaligned(), Relaxed)
        };
    }
    // SAFETY: both ranges hold `length` bytes, and each atomic store is aligned.
    unsafe {
        match length {
            8 if target.addr().is_multiple_of(8) => once!(AtomicU64, u64),
            4 if target.addr().is_multiple_of(4) => once!(AtomicU32, u32),
            2 if target.addr().is_multiple_of(2) => once!(AtomicU16, u16),
            _ => cpu::copy(from, target, length),
        }
    }
}
