//! Puts and gets whose local memory is on a GPU.
//!
//! A short put is copied to the host, and goes on from there. Any other has the driver copy to or
//! from a mapped region, or a local peer's GPU by IPC, or else takes the NIC or the served path.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;

use halyard_config::warn_once;
use halyard_cuda::{Import, Opened, Share};
use halyard_hal::{Error, ErrorKind, MemoryKind, Peer, Result, Span};

use super::{Router, Shortcut};
use crate::one_sided::action::Action;
use crate::one_sided::board::Listing;
use crate::one_sided::key::Access;
use crate::one_sided::wire::{SHARE, Shares};
use crate::one_sided::{Context, Location, Notify, Path, Pause};

/// The most regions of one peer whose shares a context remembers.
const MOST_REGIONS: usize = 1024;
/// Serving this much takes as long as one turn on a GPU that is shared without MPS.
const WORTH_A_TURN: usize = 256 << 10;

/// By a region's serial number, the allocations that hold it, or none if IPC does not reach it.
pub(super) type KnownShares = BTreeMap<u64, Arc<[Share]>>;

impl Router {
    /// Starts an action whose span may be on a GPU.
    ///
    /// # Safety
    /// As for [`Router::try_mapped`].
    #[cold]
    pub(super) unsafe fn start_unsettled(
        &mut self,
        at: Location,
        action: Action,
        signal: Option<(Location, Action)>,
        notify: Notify,
    ) -> Result<()> {
        let gpu = &self.domain.0.table.gpu;
        let mut room = MaybeUninit::<[u8; Context::INJECT_LIMIT]>::uninit();
        let action = match action {
            Action::Put(source) => Action::Put(match gpu.inspect(source)? {
                short
                    if short.kind() == MemoryKind::Cuda && short.len() <= Context::INJECT_LIMIT =>
                {
                    let copy = Span::new(room.as_mut_ptr().cast(), short.len())
                        .with_kind(MemoryKind::Host);
                    // SAFETY: the caller's promise. A put this short is done with the copy on return.
                    unsafe { gpu.copy(copy, short) }.map(|()| copy)?
                }
                source => source,
            }),
            Action::Get(into) => Action::Get(gpu.inspect(into)?),
            atomic => atomic,
        };
        // SAFETY: the caller's promise.
        unsafe {
            match signal {
                _ if action.on_gpu().is_some() => self.start_unmapped(at, action, signal, notify),
                Some((signal, update)) => self.start_signalled(at, action, signal, update, notify),
                None => self.start(at, action, notify),
            }
        }
    }

    /// Carries out an action on `local`, which is on a GPU, if that needs no help from the peer.
    ///
    /// # Safety
    /// As for [`Router::try_mapped`].
    pub(super) unsafe fn take_gpu_shortcut(
        &mut self,
        at: Location,
        action: Action,
        local: Span,
    ) -> Result<Option<Path>> {
        let (table, access) = (self.domain.0.table.clone(), at.access(&action));
        // SAFETY: the caller's promise, and the view or the entry is held and admits it.
        unsafe {
            if let Some(target) = at.mapped(&action) {
                return table
                    .gpu
                    .apply(action, target, MemoryKind::Host)
                    .map(|()| Some(Path::Mapped));
            }
            if let Shortcut::Own = self.connect(at.peer)?.shortcut {
                let reach = |it: Arc<crate::one_sided::table::Entry>| {
                    Ok((it.reach(it.key, access, local.len())?, it))
                };
                let found = table.find(access.key).and_then(reach);
                let (target, entry) = found.map_err(|refusal| refusal.explain(at.peer, access))?;
                return table
                    .gpu
                    .apply(action, target, entry.span.kind())
                    .map(|()| Some(Path::Mapped));
            }
            self.try_ipc(at.peer, access, action, local)
        }
    }

    /// Runs `work` on the listing of a local peer's region, which stays registered meanwhile.
    fn claim<T>(
        &mut self,
        peer: Peer,
        key: u64,
        work: impl FnOnce(Listing) -> T,
    ) -> Result<Option<T>> {
        let Shortcut::Neighbour(neighbour) = &self.connect(peer)?.shortcut else { return Ok(None) };
        Ok(neighbour.claim(key, work))
    }

    unsafe fn try_ipc(
        &mut self,
        peer: Peer,
        access: Access,
        action: Action,
        local: Span,
    ) -> Result<Option<Path>> {
        let gpu = self.domain.0.table.gpu.clone();
        let listing = self.claim(peer, access.key, |listing| listing)?;
        let Some(listing) = listing.filter(|it| it.gpu_serial != 0 && gpu.settings.cuda_ipc) else {
            return Ok(None);
        };
        let offset = listing.key.admit(access).map_err(|refusal| refusal.explain(peer, access))?;
        let (address, shares) =
            (listing.address.wrapping_add(offset as u64), self.shares_of(peer, listing)?);
        let Some(first) = shares.first() else { return Ok(None) };
        if local.len() <= WORTH_A_TURN && gpu.mover().takes_turns(local, first.ticket.gpu)? {
            return Ok(None);
        }
        let touched = Share::touched(&shares, address, local.len());
        let imports =
            touched.map(|share| self.import(peer, share, local)).collect::<Result<Vec<_>>>();
        let located = imports.and_then(|it| Ok((Share::locate(&shares, &it, address, local)?, it)));
        let (mut copies, _imports) = match located {
            Ok(located) => located,
            Err(why) => {
                warn_once!(
                    "CUDA IPC with {peer} failed, so its service thread copies for puts and gets: {why}"
                );
                self.connect(peer)?.shares.insert(listing.gpu_serial, Arc::default());
                return Ok(None);
            }
        };
        if let Action::Put(_) = action {
            copies.iter_mut().for_each(|(to, from, _)| std::mem::swap(to, from));
        }
        let copy = |now: Listing| {
            // SAFETY: the caller's promise, and the claim and the imports keep the other end.
            (now.gpu_serial == listing.gpu_serial)
                .then(|| unsafe { gpu.copy_across(local, &copies) })
        };
        self.claim(peer, access.key, copy)?
            .flatten()
            .map(|done| done.map(|()| Path::Ipc))
            .transpose()
    }

    fn shares_of(&mut self, peer: Peer, listing: Listing) -> Result<Arc<[Share]>> {
        if let Some(known) = self.connect(peer)?.shares.get(&listing.gpu_serial) {
            return Ok(known.clone());
        }
        let answer = match self.ask::<Shares>(peer, SHARE, listing.key.id) {
            // The served path will say what is wrong with the key.
            Err(error) if error.kind() == ErrorKind::Access => return Ok(Arc::default()),
            answer => answer?.0,
        };
        let (known, shares) =
            (&mut self.connect(peer)?.shares, answer.of(listing.gpu_serial).into());
        if known.len() == MOST_REGIONS {
            known.clear();
        }
        Ok(known.entry(listing.gpu_serial).or_insert(shares).clone())
    }

    fn import(
        &self,
        peer: Peer,
        share: &Share,
        local: Span,
    ) -> std::result::Result<Arc<Import>, Error> {
        let (mut descriptor, mut pause) = (None, Pause::default());
        loop {
            let mut mover = self.domain.0.table.gpu.mover();
            let was_empty = !mover.holds_imports();
            let opened =
                mover.import(local, peer, &share.ticket, descriptor.as_ref().map(AsFd::as_fd));
            drop(mover);
            match opened? {
                Opened::Ready(import) => {
                    // The engine sweeps them, for as long as there are any.
                    was_empty.then(|| self.domain.0.service.remind());
                    return Ok(import);
                }
                Opened::WantsDescriptor => {
                    descriptor = Some(self.domain.fetch_descriptor(peer, share.token)?)
                }
                Opened::Later => _ = pause.once(),
            }
        }
    }
}
