//! A domain's copies to and from GPUs, which its contexts and its service thread share.
//!
//! The lock is never held while a copy within a GPU runs, since that may wait for a kernel.

use std::fmt;

use halyard_config::Settings;
use halyard_cuda::Mover;
use halyard_hal::lock::{Mutex, MutexGuard, SleepLock};
use halyard_hal::{MemoryKind, Result, Span};

use super::Pause;
use super::action::Action;

pub(crate) struct Gpu {
    mover: Mutex<SleepLock, Mover>,
    /// Held by whoever is next for the mover.
    turn: Mutex<SleepLock, ()>,
    pub(super) settings: Settings,
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").finish_non_exhaustive()
    }
}

impl Gpu {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            mover: Mutex::new(Mover::new(settings)),
            turn: Mutex::new(()),
            settings: settings.clone(),
        }
    }

    /// Takes the lock in turn. Otherwise an owner that polls a signal on its GPU would keep out
    /// the service thread that is to set it.
    pub fn mover(&self) -> MutexGuard<'_, SleepLock, Mover> {
        let _turn = self.turn.lock();
        self.mover.lock()
    }

    /// The span with its kind settled.
    pub(super) fn inspect(&self, span: Span) -> Result<Span> {
        halyard_cuda::inspect_if(self.settings.cuda_detect, span)
    }

    /// Whether a span on a GPU may be given to the NIC.
    pub(super) fn suits_nic(&self, span: Span) -> bool {
        self.settings.cuda_rdma && halyard_cuda::stays_put(span)
    }

    /// Copies between spans of one length and of settled kinds, and waits for that.
    ///
    /// # Safety
    /// `to` is writable, `from` is readable, and they lie apart.
    pub(super) unsafe fn copy(&self, to: Span, from: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match (to.kind(), from.kind()) {
                (MemoryKind::Cuda, MemoryKind::Cuda) => {
                    self.copy_across(to, &[(to.address() as u64, from.address() as u64, to.len())])
                }
                _ => self.mover().copy(to, from),
            }
        }
    }

    /// [`Mover::copy_across`], and waits for that.
    ///
    /// # Safety
    /// All the ranges are valid during the call.
    pub(super) unsafe fn copy_across(
        &self,
        local: Span,
        copies: &[(u64, u64, usize)],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let (mark, started) = unsafe { self.mover().copy_across(local, copies) };
        let mut pause = Pause::default();
        while !mark.map_or(Ok(true), |mark| self.mover().has_reached(mark))? {
            pause.once();
        }
        started
    }

    /// Carries out `action` at `target`, whose memory is of that kind. An atomic is a read and a
    /// write, between which no other atomic of the domain can come.
    ///
    /// # Safety
    /// As for [`Action::apply`], and the action's span is of a settled kind.
    pub(super) unsafe fn apply(
        &self,
        action: Action,
        target: *mut u8,
        kind: MemoryKind,
    ) -> Result<()> {
        let there = Span::new(target, action.length()).with_kind(kind);
        // SAFETY: the caller's promise, and the word is aligned and wide enough.
        unsafe {
            match action {
                Action::Put(source) => self.copy(there, source),
                Action::Get(into) => self.copy(into, there),
                Action::Atomic(atomic, result) => {
                    let (mut mover, mut word) = (self.mover(), 0u64);
                    let here =
                        Span::new((&raw mut word).cast(), there.len()).with_kind(MemoryKind::Host);
                    mover.copy(here, there)?;
                    let earlier = atomic.run(here.address());
                    // Writing back what was read could undo a kernel's store.
                    if here.address().cast::<u64>().read() != earlier {
                        mover.copy(there, here)?;
                    }
                    atomic.deliver(earlier, result);
                    Ok(())
                }
            }
        }
    }
}
