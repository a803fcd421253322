//! The endpoint's record of each operation, from its start until its caller takes the result.
//!
//! Records are flat, and are written and read field by field, since moving one whole is slow.

use std::mem::ManuallyDrop;

use halyard_hal::{Completion, Envelope, MatchedQueue, Outcome, Peer, RequestId, Result, Tag};

use crate::engine::Engine;
use crate::list::{List, Nodes};
use crate::slab::{Handle, Slab, occupy};

#[derive(Default)]
pub struct Operations {
    records: Slab<Record>,
    /// The requests that have completed, oldest first.
    finished: List,
    nodes: Nodes,
}

pub struct Record {
    /// `None` for a blocking call, which borrows its buffer and takes its own result.
    pub buffer: Option<Vec<u8>>,
    pub envelope: Envelope,
    /// The caller's word.
    pub context: u64,
    /// `None` while it is pending.
    pub outcome: Option<Outcome>,
    id: RequestId,
}

impl Operations {
    /// Records an operation that `post` starts with the word it is given, or completes at once.
    /// `envelope` is what a send will report.
    #[inline(always)]
    pub fn start(
        &mut self,
        buffer: Option<Vec<u8>>,
        envelope: Option<Envelope>,
        context: u64,
        post: impl FnOnce(u64) -> Result<Option<RequestId>>,
    ) -> Result<Handle> {
        // The caller's buffer must outlive the post, even if that unwinds.
        let (owned, buffer) = (buffer.is_some(), ManuallyDrop::new(buffer));
        let pending = match post(self.records.next_handle().0) {
            Ok(pending) => pending,
            Err(error) => {
                drop(ManuallyDrop::into_inner(buffer));
                return Err(error);
            }
        };
        let handle = self.records.insert_with(|| Record {
            buffer: ManuallyDrop::into_inner(buffer),
            envelope: envelope.unwrap_or(Envelope::new(Peer::from_number(0), Tag::new(0), 0)),
            context,
            outcome: pending.is_none().then_some(Outcome::Done),
            id: pending.unwrap_or(RequestId(Handle::STALE.0)),
        });
        if owned && pending.is_none() {
            self.nodes.push(&mut self.finished, handle.index(), ());
        }
        Ok(handle)
    }

    /// Files the engine's completions.
    #[inline(always)]
    pub fn collect(&mut self, engine: &mut Engine) {
        while engine
            .read_completion(
                #[inline(always)]
                |completion| self.file(completion),
            )
            .is_some()
        {}
    }

    #[inline(always)]
    fn file(&mut self, Completion { context, envelope, outcome, .. }: &Completion) {
        let index = Handle(*context).index();
        let record = &mut self.records[index];
        record.envelope = Envelope::new(envelope.peer, envelope.tag, envelope.length);
        match outcome {
            Outcome::Done => occupy(&mut record.outcome, Outcome::Done),
            other => occupy(&mut record.outcome, other.clone()),
        }
        if record.buffer.is_some() {
            self.nodes.push(&mut self.finished, index, ());
        }
    }

    /// Whether the request has completed, or `None` if there is no such request.
    #[inline(always)]
    pub fn request_is_finished(&mut self, handle: Handle) -> Option<bool> {
        let record = self.records.get(handle).filter(|record| record.buffer.is_some())?;
        Some(record.outcome.is_some())
    }

    #[inline(always)]
    pub fn is_finished(&self, index: u32) -> bool {
        self.records[index].outcome.is_some()
    }

    pub fn cancel(&mut self, engine: &mut Engine, index: u32) {
        engine.cancel(self.records[index].id);
    }

    /// The request that completed first of those not yet taken.
    #[inline(always)]
    pub fn oldest_finished(&self) -> Option<Handle> {
        (!self.finished.is_empty()).then(|| self.records.handle(self.finished.head))
    }

    /// The request that completed last of those not yet taken.
    pub fn newest_finished(&self) -> Option<Handle> {
        (!self.finished.is_empty()).then(|| self.records.handle(self.finished.tail))
    }

    /// Ends the record of an operation that has completed.
    #[inline(always)]
    pub fn take(&mut self, index: u32) -> Record {
        if self.records[index].buffer.is_some() {
            self.nodes.remove(&mut self.finished, index);
        }
        self.records.remove(index)
    }
}
