//! Picks the way for a matched offer from a local peer's GPU, and opens what that way needs.

use std::os::fd::AsFd;
use std::sync::Arc;

use halyard_config::warn_once;
use halyard_cuda::{Buffers, Import, Opened, Share};
use halyard_hal::{Descriptor, Error, ErrorKind, Peer, Result, Span};

use super::super::State;
use super::super::receive::Receive;
use super::super::wire::Frame;
use super::errand::Errand;
use super::landing::{Ending, outcome_of};
use super::offer::Note;
use super::{Gpu, is_local, on_gpu};
use crate::slab::Handle;

/// Allocations that would not open are remembered, up to this many.
const REFUSALS: usize = 1024;

pub struct Pull {
    pub peer: Peer,
    receive: Handle,
    note: Note,
    /// Whether a copy from GPU to GPU is still to be tried.
    direct: bool,
    /// The note's first shares.
    imports: Vec<Arc<Import>>,
    /// For the next share.
    errand: Option<Errand>,
    descriptor: Option<Descriptor>,
}

/// What we have of a peer's bounce buffers.
pub enum Lender {
    Asked(Errand),
    Mapped(Arc<Buffers>),
    Refused,
}

impl Lender {
    pub fn into_buffers(self) -> Option<Arc<Buffers>> {
        if let Self::Mapped(buffers) = self { Some(buffers) } else { None }
    }
}

/// What came of a try at the direct way.
enum Direct {
    /// It takes these copies, each of `(to, from, length)`.
    Ready(Vec<(u64, u64, usize)>),
    Later,
    /// Another way is faster, or it is known not to work.
    Declined,
}

impl Gpu {
    fn try_direct(&mut self, pull: &mut Pull, into: Span) -> Result<Direct> {
        let (Note { head, shares }, to) = (&pull.note, into.address() as u64);
        if !self.settings.cuda_ipc || into.len() <= self.settings.cuda_ipc_threshold {
            return Ok(Direct::Declined);
        }
        if self.kin.contains(&pull.peer) {
            return Ok(Direct::Ready(vec![(to, head.address, into.len())]));
        }
        let Some(first) = shares.first() else { return Ok(Direct::Declined) };
        if into.len() <= self.settings.cuda_ipc_shared_threshold
            && self.mover.takes_turns(into, first.ticket.gpu)?
        {
            return Ok(Direct::Declined);
        }
        if self.refused.contains(&(pull.peer, first.ticket.id)) {
            self.counters.ipc_refused += 1;
            return Ok(Direct::Declined);
        }
        for share in Share::touched(shares, head.address, into.len()).skip(pull.imports.len()) {
            if let Some(errand) = &pull.errand {
                let Some(descriptor) = errand.outcome()? else { return Ok(Direct::Later) };
                (pull.errand, pull.descriptor) = (None, Some(descriptor));
            }
            let descriptor = pull.descriptor.as_ref().map(AsFd::as_fd);
            let opened = self.mover.import(into, pull.peer, &share.ticket, descriptor);
            self.arrange_sweeps();
            match opened? {
                Opened::Ready(import) => pull.imports.push(import),
                Opened::Later => return Ok(Direct::Later),
                Opened::WantsDescriptor => {
                    pull.errand = Some(Errand::start(&self.domain, pull.peer, share.token)?);
                    return Ok(Direct::Later);
                }
            }
            pull.descriptor = None;
        }
        Share::locate(shares, &pull.imports, head.address, into).map(Direct::Ready)
    }

    #[cold]
    fn refuse_direct(&mut self, pull: &Pull, why: &Error) {
        let peer = self.service.describe(pull.peer);
        warn_once!("CUDA IPC with {peer} failed, so GPU messages take bounce buffers: {why}");
        self.counters.ipc_refused += 1;
        if self.refused.len() >= REFUSALS {
            self.refused.clear();
        }
        if let Some(first) = pull.note.shares.first().filter(|_| why.kind() != ErrorKind::Limit) {
            self.refused.insert((pull.peer, first.ticket.id));
        }
    }

    /// Whether we can read the bounce buffers that `peer` offers as `token`, once that is known.
    fn can_borrow(&mut self, peer: Peer, token: u64) -> Option<bool> {
        let next = match self.lenders.get(&peer) {
            _ if token == 0 => return Some(false),
            None => Errand::start(&self.domain, peer, token).map(Lender::Asked),
            Some(Lender::Asked(errand)) => {
                let file = errand.outcome().transpose()?;
                file.and_then(|file| Buffers::map(&file)).map(|it| Lender::Mapped(Arc::new(it)))
            }
            Some(Lender::Mapped(_)) => return Some(true),
            Some(Lender::Refused) => {
                self.counters.sharing_refused += 1;
                return Some(false);
            }
        };
        let explain = |why| {
            warn_once!(
                "cannot map a local peer's bounce buffers, so GPU messages are copied twice more: {why}"
            );
            Lender::Refused
        };
        self.lenders.insert(peer, next.unwrap_or_else(explain));
        self.can_borrow(peer, token)
    }
}

impl State {
    /// Has the payload of a matched offer come by the best way that works.
    pub(in super::super) fn pull(&mut self, peer: Peer, receive: Handle, note: Note) {
        let (imports, errand, descriptor) = (Vec::new(), None, None);
        let mut pull = Pull { peer, receive, note, direct: true, imports, errand, descriptor };
        if !self.gpu.pulls.is_empty() || self.start_pull(&mut pull).is_none() {
            self.gpu.pulls.push_back(pull);
        }
    }

    /// Says whether anything happened.
    pub(super) fn advance_pulls(&mut self) -> bool {
        let mut pulls = std::mem::take(&mut self.gpu.pulls);
        // Behind one that waits, the same peer's would only ask for the same things again.
        let (before, mut waiting) = (pulls.len(), Vec::new());
        pulls.retain_mut(|pull| {
            waiting.contains(&pull.peer)
                || self.start_pull(pull).is_none() && {
                    waiting.push(pull.peer);
                    true
                }
        });
        self.gpu.pulls = pulls;
        self.gpu.pulls.len() < before
    }

    /// `None` while it must wait.
    fn start_pull(&mut self, pull: &mut Pull) -> Option<()> {
        let (peer, receive) = (pull.peer, pull.receive);
        let Some(&mut transfer) = self.transfer(peer, receive) else { return Some(()) };
        let local = is_local(self.links.of(peer).route?.lane);
        let into = on_gpu(&self.receives[receive.index()].buffer).filter(|_| local && pull.direct);
        if let Some(into) = into.map(|span| span.part(0, transfer.back)) {
            let (mark, result) = match self.gpu.try_direct(pull, into) {
                // SAFETY: the poster keeps the span writable, and the ending keeps the imports.
                Ok(Direct::Ready(copies)) => unsafe { self.gpu.mover.copy_across(into, &copies) },
                Ok(Direct::Later) => return None,
                declined => (None, declined.map(drop)),
            };
            if let Some(mark) = mark {
                let Receive { buffer, context, .. } = self.receives.remove(receive.index());
                let (envelope, imports) = (transfer.envelope, std::mem::take(&mut pull.imports));
                let (outcome, source) =
                    (outcome_of(envelope, buffer.len(), result), Some((transfer.send, imports)));
                self.gpu.crossing.push_back(Ending { mark, context, envelope, outcome, source });
                return Some(());
            }
            if let Err(why) = result {
                self.gpu.refuse_direct(pull, &why);
            }
            (pull.direct, pull.imports) = (false, Vec::new());
        }
        let fetch = match local && self.gpu.can_borrow(peer, pull.note.head.pool)? {
            true => Frame::Borrow { send: transfer.send, receive, length: transfer.back },
            false => transfer.fetch(receive),
        };
        self.notify(peer, fetch);
        Some(())
    }
}
