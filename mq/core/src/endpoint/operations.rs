//! The endpoint's record of each operation, from its start until its caller takes the result.

use halyard_hal::{Completion, MatchedQueue, RequestId, Result};

use crate::engine::Engine;
use crate::list::{List, Nodes};
use crate::slab::{Handle, Slab};

#[derive(Default)]
pub struct Operations {
    records: Slab<Record>,
    /// Those that have completed and own their buffer, oldest first.
    finished: List,
    nodes: Nodes,
}

struct Record {
    state: State,
    /// `None` for a blocking call, which borrows its buffer and takes its own result.
    buffer: Option<Vec<u8>>,
}

enum State {
    Pending(RequestId),
    Finished(Completion),
}

/// What an operation's start gave: an id, or at once a result.
pub type Started = std::result::Result<RequestId, Completion>;

impl Operations {
    /// Records an operation that `start` posts with the context it is given.
    #[inline(always)]
    pub fn start(
        &mut self,
        buffer: Option<Vec<u8>>,
        start: impl FnOnce(u64) -> Result<Started>,
    ) -> Result<Handle> {
        let handle =
            self.records.insert(Record { state: State::Pending(RequestId(u64::MAX)), buffer });
        match start(handle.0) {
            Ok(Ok(id)) => self.records[handle.index()].state = State::Pending(id),
            Ok(Err(completion)) => self.finish(completion),
            Err(error) => {
                self.records.remove(handle.index());
                return Err(error);
            }
        }
        Ok(handle)
    }

    /// Files the engine's completions.
    #[inline(always)]
    pub fn collect(&mut self, engine: &mut Engine) {
        while let Some(completion) = engine.next_completion() {
            self.finish(completion);
        }
    }

    #[inline(always)]
    fn finish(&mut self, completion: Completion) {
        let index = Handle(completion.context).index();
        let record = &mut self.records[index];
        record.state = State::Finished(completion);
        if record.buffer.is_some() {
            self.nodes.push(&mut self.finished, index, ());
        }
    }

    /// Whether `handle` names an operation that owns its buffer and whose result is untaken.
    #[inline]
    pub fn is_request(&mut self, handle: Handle) -> bool {
        self.records.get(handle).is_some_and(|record| record.buffer.is_some())
    }

    pub fn cancel(&mut self, engine: &mut Engine, handle: Handle) {
        if let Some(Record { state: State::Pending(id), .. }) = self.records.get(handle) {
            engine.cancel(*id);
        }
    }

    /// The result and buffer of the operation at `index`, if it has completed.
    #[inline(always)]
    pub fn take(&mut self, index: u32) -> Option<(Completion, Vec<u8>)> {
        if let State::Pending(_) = self.records[index].state {
            return None;
        }
        let Record { state: State::Finished(completion), buffer } = self.records.remove(index)
        else {
            return None;
        };
        if buffer.is_some() {
            self.nodes.remove(&mut self.finished, index);
        }
        Some((completion, buffer.unwrap_or_default()))
    }

    #[inline]
    pub fn take_oldest(&mut self) -> Option<(Completion, Vec<u8>)> {
        if self.finished.is_empty() { None } else { self.take(self.finished.head) }
    }
}
