//! The end of a receive into a GPU, which comes when the last copy into its buffer has ended. That
//! holds for one that fails too, since its caller may then free the buffer.

use std::collections::VecDeque;
use std::sync::Arc;

use halyard_cuda::{Buffers, Import, Mark, Mover};
use halyard_hal::{Buffer, Envelope, Error, ErrorKind, Outcome, Payload, Peer, Result, Span};

use super::super::State;
use super::super::receive::{Receive, fill};
use super::super::wire::Frame;
use super::on_gpu;
use super::pull::Lender;
use crate::slab::Handle;

/// A receive that waits for nothing but `mark`.
pub struct Ending {
    pub mark: Mark,
    pub context: u64,
    pub envelope: Envelope,
    pub outcome: Outcome,
    /// The send whose buffer is being read, and the imports through which.
    pub source: Option<(Handle, Vec<Arc<Import>>)>,
}

/// A peer's bounce buffer, which goes back at `mark`.
pub struct Loan {
    mark: Mark,
    peer: Peer,
    buffer: usize,
    _mapping: Arc<Buffers>,
}

pub fn outcome_of(envelope: Envelope, capacity: usize, result: Result<()>) -> Outcome {
    match result {
        Err(error) => Outcome::Failed(error),
        Ok(()) if envelope.length > capacity => Outcome::Truncated { received: capacity },
        Ok(()) => Outcome::Done,
    }
}

#[cold]
fn unwritten(cause: Error) -> Error {
    Error::new(cause.kind(), format_args!("cannot write a message to its GPU: {cause}"))
}

/// Takes the first of `queue` if its mark is reached, with what came of its copies.
fn pop_reached<T>(
    mover: &mut Mover,
    queue: &mut VecDeque<T>,
    mark: fn(&T) -> Mark,
) -> Option<(T, Result<()>)> {
    let reached = mover.has_reached(mark(queue.front()?));
    if let Ok(false) = reached { None } else { Some((queue.pop_front()?, reached.map(drop))) }
}

impl State {
    /// Ends a receive that has matched, whatever its buffer, as `result` says.
    #[inline]
    pub(in super::super) fn end_receive(
        &mut self,
        context: u64,
        envelope: Envelope,
        mut buffer: Buffer,
        result: Result<()>,
    ) {
        let result = match &mut buffer {
            Buffer::Packed(packer) => packer.failure().map_or(result, Err),
            Buffer::Span(_) => result,
        };
        match on_gpu(&buffer) {
            Some(span) => self.end_receive_on_gpu(context, envelope, span, result),
            None => self.complete(context, envelope, outcome_of(envelope, buffer.len(), result)),
        }
    }

    #[inline(never)]
    fn end_receive_on_gpu(
        &mut self,
        context: u64,
        envelope: Envelope,
        span: Span,
        result: Result<()>,
    ) {
        let (mark, started) = self.gpu.mover.seal(span);
        let outcome = outcome_of(envelope, span.len(), result.and(started.map_err(unwritten)));
        let Some(mark) = mark else { return self.complete(context, envelope, outcome) };
        self.gpu.landing.push_back(Ending { mark, context, envelope, outcome, source: None });
        self.chores = true;
    }

    /// Says whether anything happened.
    pub(super) fn advance_landings(&mut self) -> bool {
        let mut any = false;
        // First, so that a caller who exits on a completion has given back all that it borrowed.
        while let Some((loan, _)) =
            pop_reached(&mut self.gpu.mover, &mut self.gpu.loans, |it| it.mark)
        {
            self.notify(loan.peer, Frame::Return(loan.buffer));
            any = true;
        }
        loop {
            let gpu = &mut *self.gpu;
            let mut next = |queue| pop_reached(&mut gpu.mover, queue, |it: &Ending| it.mark);
            let Some((ending, copied)) = next(&mut gpu.landing).or_else(|| next(&mut gpu.crossing))
            else {
                return any;
            };
            let Ending { context, envelope, outcome, source, .. } = ending;
            let mut failure = copied.err().map(unwritten);
            if let Some((send, _imports)) = source {
                // A sender that has left may have changed its buffer while we read it.
                let removed = || Error::new(ErrorKind::PeerLost, "its sender was removed");
                let link = self.links.get(envelope.peer);
                failure =
                    failure.or(link.map_or_else(|| Some(removed()), |link| link.lost.clone()));
                self.notify(envelope.peer, Frame::Done(send));
            }
            self.complete(context, envelope, failure.map_or(outcome, Outcome::Failed));
            any = true;
        }
    }

    /// Takes the next `length` bytes of a message from one of its sender's bounce buffers. `None` if
    /// the frame breaks the protocol.
    pub(in super::super) fn on_lend(
        &mut self,
        peer: Peer,
        receive: Handle,
        offset: usize,
        buffer: usize,
        length: usize,
    ) -> Option<()> {
        let Lender::Mapped(mapping) = self.gpu.lenders.get(&peer)? else { return None };
        let (from, mapping) = (mapping.part(buffer, length)?, mapping.clone());
        let transfer = self.transfer(peer, receive)?;
        (transfer.expects_in_place(offset) && (1..=transfer.back - offset).contains(&length))
            .then_some(())?;
        transfer.front += length;
        let into = &mut self.receives[receive.index()].buffer;
        // SAFETY: the poster keeps the buffer writable, the offset was just checked, and the loan
        // keeps the mapping.
        let mark = unsafe {
            match on_gpu(into) {
                Some(span) => self.gpu.mover.upload(span.part(offset, length), &mapping, from),
                None => {
                    fill(&mut self.gpu, into, offset, Payload::new(from.address(), length));
                    None
                }
            }
        };
        match mark {
            Some(mark) => self.gpu.loans.push_back(Loan { mark, peer, buffer, _mapping: mapping }),
            None => self.notify(peer, Frame::Return(buffer)),
        }
        self.chores = true;
        self.finish_if_whole(receive.index());
        Some(())
    }

    /// `None` if the frame breaks the protocol.
    pub(in super::super) fn on_abort(&mut self, peer: Peer, receive: Handle) -> Option<()> {
        let transfer = *self.transfer(peer, receive).filter(|it| it.expects_in_place(it.front))?;
        let Receive { buffer, context, .. } = self.receives.remove(receive.index());
        let why =
            format_args!("{} could not read the message from its GPU", self.service.describe(peer));
        let error = Error::new(ErrorKind::System, why);
        self.end_receive(context, transfer.envelope, buffer, Err(error));
        Some(())
    }
}
