//! What a context can do for a local peer with no help from its service thread.

use std::collections::BTreeMap;
use std::sync::Arc;

use halyard_config::warn_once;
use halyard_hal::cpu;
use nix::errno::Errno;

use super::action::Action;
use super::board::{Board, Listing};
use super::cross_memory::Process;
use super::key::{Access, Verdict};
use super::segment::View;

/// What came of an attempt to go direct.
pub(super) enum Attempt {
    Done(super::Path),
    /// The region can be mapped, and has not been.
    MapFirst,
    Declined,
}

#[derive(Debug)]
pub(super) struct Neighbour {
    board: Board,
    seat: usize,
    /// `None` if cross-memory attach is off or was refused.
    process: Option<Process>,
    /// For bare keys. `None` where mapping failed.
    views: BTreeMap<u64, Option<Arc<View>>>,
}

impl Neighbour {
    pub fn new(board: Board, seat: usize, process: Option<Process>) -> Self {
        Self { board, seat, process, views: BTreeMap::new() }
    }

    /// Keeps the outcome of mapping the region of `id`, and drops the views of regions now gone.
    pub fn remember(&mut self, id: u64, view: Option<Arc<View>>) {
        self.views.retain(|_, view| view.as_ref().is_none_or(|view| !view.is_revoked()));
        self.views.insert(id, view);
    }

    /// Carries out `action` if it can. It asks for a mapping only if `may_map`.
    ///
    /// # Safety
    /// The action's local memory is valid.
    pub unsafe fn attempt(
        &mut self,
        access: Access,
        action: &Action,
        may_map: bool,
    ) -> Verdict<Attempt> {
        let may_map = match self.views.get(&access.key) {
            Some(Some(view)) if !view.is_revoked() => {
                if !view.key.suits_cpu(action) {
                    return Ok(Attempt::Declined);
                }
                // SAFETY: the caller's promise, and the view admits it.
                unsafe { action.apply(view.admit(access)?) };
                return Ok(Attempt::Done(super::Path::Mapped));
            }
            Some(None) => false,
            _ => may_map,
        };
        let process = &mut self.process;
        let attempt = |listing: Listing| {
            let offset = listing.key.admit(access)?;
            if may_map && listing.key.mappable {
                return Ok(Attempt::MapFirst);
            }
            // SAFETY: the caller's promise.
            let copied =
                listing.gpu_serial == 0 && unsafe { copy(process, listing, offset, action) };
            Ok(if copied { Attempt::Done(super::Path::CrossMemory) } else { Attempt::Declined })
        };
        // Only the owner knows whether a key that is not on its board is wrong.
        self.board.claim(self.seat, access.key, attempt).unwrap_or(Ok(Attempt::Declined))
    }

    /// See [`Board::claim`].
    pub fn claim<T>(&self, key: u64, work: impl FnOnce(Listing) -> T) -> Option<T> {
        self.board.claim(self.seat, key, work)
    }
}

/// Tries cross-memory attach, and gives it up for good if the process is out of reach. The served
/// path then does the work, or finds out what is wrong.
unsafe fn copy(
    process: &mut Option<Process>,
    listing: Listing,
    offset: usize,
    action: &Action,
) -> bool {
    let (Some(target), Action::Put(local) | Action::Get(local)) = (*process, *action) else {
        return false;
    };
    let write = matches!(action, Action::Put(_));
    let address = listing.address.wrapping_add(offset as u64);
    // In a region with holes, the kernel would write the pages before one and then stop.
    let spans_pages = || address as usize % cpu::page_size() + local.len() > cpu::page_size();
    if write && listing.address == 0 && spans_pages() {
        return false;
    }
    // SAFETY: the caller's promise.
    unsafe { target.copy(local, address, write) }.unwrap_or_else(|errno| {
        if errno != Errno::ESRCH {
            warn_once!(
                "cross-memory attach was refused ({errno}), so puts and gets on registered memory \
                 go through the target's service thread, which is slower; allow ptrace between \
                 ranks, or set HALYARD_SHM_CMA=no"
            );
        }
        *process = None;
        false
    })
}
