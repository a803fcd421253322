//! Reads, writes and atomics under way. One of libfabric's is any number of the engine's, and
//! completes when the last of those has taken effect at the peer.
//!
//! A write's completion data follows it as an active message: the data for a handler, and the
//! write's length for a payload. Such a write completes when that has left too, since its program may
//! then make no more calls.

use std::time::Instant;

use halyard::one_sided::{self, Notify, Pause};
use halyard::{Error, Peer};
use slab::Slab;

use crate::abi::*;
use crate::boundary::{Errno, Result, allow};
use crate::entries::Entry;
use crate::messages::TRANSMIT_DEFAULTS;
use crate::state::State;

pub struct OneSided {
    /// `None` once the endpoint has closed.
    context: Option<one_sided::Context>,
    operations: Slab<Operation>,
    /// Operations that have ended, and that a later poll is to report.
    held: Vec<(Entry, Hold)>,
}

enum Hold {
    /// Its notice to this peer may still be queued in the engine.
    Announcing(Peer),
    /// A counter's wait ends only at a failure that is counted during it. So none may be counted in
    /// a call that starts an operation.
    Failed(Error),
}

struct Operation {
    context: Context,
    flags: u64,
    notice: Option<Notice>,
    peer: Peer,
    parts_left: usize,
    failure: Option<Error>,
}

/// What the target of a write with completion data is told.
#[derive(Clone, Copy)]
pub struct Notice {
    pub data: u32,
    pub length: usize,
}

/// How far a part of an operation got in the call that started it.
pub enum Started {
    /// The engine will report its end.
    Pending,
    Finished,
}

/// What every one-sided call has.
#[derive(Clone, Copy)]
pub struct Call {
    peer: u64,
    context: Context,
    /// `None` stands for the endpoint's.
    pub flags: Option<u64>,
    silent: bool,
    pub notice: Option<Notice>,
}

impl Call {
    pub fn new(peer: u64, context: Context) -> Self {
        Self { peer, context, flags: None, silent: false, notice: None }
    }

    pub fn with_flags(peer: u64, context: Context, flags: u64) -> Result<Self> {
        allow(flags, TRANSMIT_DEFAULTS | FI_MORE)?;
        Ok(Self { flags: Some(flags), ..Self::new(peer, context) })
    }

    pub fn injected(peer: u64) -> Self {
        Self { flags: Some(FI_INJECT), silent: true, ..Self::new(peer, 0) }
    }
}

impl OneSided {
    pub fn new(domain: one_sided::Domain) -> Self {
        Self { context: Some(domain.context()), operations: Slab::new(), held: Vec::new() }
    }

    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        !self.operations.is_empty() || !self.held.is_empty()
    }
}

impl State {
    /// Starts an operation of `kind` by calling `start` for each of its parts. An error from that
    /// ends it with a failure in the queue, just as if the peer had found the fault.
    #[inline(always)]
    pub fn start_one_sided<Part>(
        &mut self,
        call: Call,
        kind: u64,
        mut parts: impl Iterator<Item = Part>,
        start: impl Fn(&mut one_sided::Context, Peer, Part, Notify) -> halyard::Result<Started>,
    ) -> Result {
        let peer = self.addresses.peer(call.peer)?;
        let reported =
            if call.silent { 0 } else { self.transmit.flags(call.flags) & FI_COMPLETION };
        let OneSided { context, operations, .. } = &mut self.one_sided;
        let context = context.as_mut().ok_or(Errno(FI_EOPBADSTATE))?;
        let (notify, mut parts_left) = (Notify::completion(operations.vacant_key() as u64), 0);
        let started = parts.try_for_each(|part| {
            let started = start(context, peer, part, notify);
            started.map(|it| parts_left += usize::from(matches!(it, Started::Pending)))
        });
        let (flags, failure) = (kind | reported, started.err());
        let Call { context, notice, .. } = call;
        let operation = Operation { context, flags, notice, peer, parts_left, failure };
        if parts_left == 0 {
            self.finish_one_sided(operation);
        } else {
            operations.insert(operation);
            // To a local peer it is done already, and its notice should not wait for a later call.
            self.take_finished_parts();
        }
        Ok(())
    }

    #[inline(always)]
    pub fn has_one_sided_work(&self) -> bool {
        self.one_sided.is_busy() || self.engine.peek_active().is_some()
    }

    pub fn collect_one_sided(&mut self) {
        self.one_sided.context.as_mut().map(one_sided::Context::progress);
        self.take_finished_parts();
        for (entry, hold) in std::mem::take(&mut self.one_sided.held) {
            match hold {
                Hold::Announcing(peer) => self.finish_announcing(entry, peer),
                Hold::Failed(error) => self.fail(entry, error.into()),
            }
        }
        while let Some(notice) = self.engine.next_active() {
            self.ring_bells();
            let flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA | FI_COMPLETION;
            let length = notice.payload.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
            let (source, data, length) = (notice.source, notice.handler.into(), length as usize);
            self.report(Entry { source, data, length, ..Entry::new(0, flags) });
            self.engine.recycle(notice);
        }
    }

    /// Waits for the operations under way, for as long as the engine waits for sends.
    pub fn finish_one_sided_before_closing(&mut self) {
        let limit = self.engine.settings().close_timeout;
        let (start, mut pause) = (Instant::now(), Pause::default());
        while !self.one_sided.operations.is_empty() && start.elapsed() < limit {
            self.collect_one_sided();
            pause.once();
        }
        self.one_sided.context = None;
        self.one_sided.operations.clear();
        self.one_sided.held.clear();
    }

    fn take_finished_parts(&mut self) {
        while let Some(part) = self.one_sided.context.as_mut().and_then(|it| it.next_completion()) {
            let operation = &mut self.one_sided.operations[part.context as usize];
            operation.failure = operation.failure.take().or(part.result.err());
            operation.parts_left -= 1;
            if operation.parts_left == 0 {
                let operation = self.one_sided.operations.remove(part.context as usize);
                self.finish_one_sided(operation);
            }
        }
    }

    fn finish_one_sided(&mut self, operation: Operation) {
        let entry = Entry::new(operation.context, operation.flags);
        let announce = || {
            let Notice { data, length } = operation.notice?;
            self.engine.send_active(operation.peer, data, &(length as u64).to_le_bytes()).err()
        };
        match operation.failure.or_else(announce) {
            Some(error) => self.one_sided.held.push((entry, Hold::Failed(error))),
            None if operation.notice.is_some() => self.finish_announcing(entry, operation.peer),
            None => self.succeed(entry),
        }
    }

    fn finish_announcing(&mut self, entry: Entry, peer: Peer) {
        if self.engine.has_queued_active(peer) {
            self.one_sided.held.push((entry, Hold::Announcing(peer)));
        } else {
            self.succeed(entry);
        }
    }
}
