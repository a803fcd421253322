//! Reads, writes and atomics under way. One of libfabric's is any number of the engine's, and
//! completes when the last of those has taken effect at the peer.

use halyard::one_sided::{self, Notify};
use halyard::{Error, Peer};
use slab::Slab;

use crate::abi::*;
use crate::boundary::{Errno, Result, allow};
use crate::messages::TRANSMIT_DEFAULTS;
use crate::queue::Entry;
use crate::state::State;

pub struct OneSided {
    /// `None` once the endpoint has closed.
    context: Option<one_sided::Context>,
    operations: Slab<Operation>,
}

struct Operation {
    context: Context,
    flags: u64,
    parts_left: usize,
    failure: Option<Error>,
}

/// What every one-sided call has.
#[derive(Clone, Copy)]
pub struct Call {
    peer: u64,
    context: Context,
    /// `None` stands for the endpoint's.
    pub flags: Option<u64>,
    silent: bool,
}

impl Call {
    pub fn new(peer: u64, context: Context) -> Self {
        Self { peer, context, flags: None, silent: false }
    }

    pub fn with_flags(peer: u64, context: Context, flags: u64) -> Result<Self> {
        allow(flags, TRANSMIT_DEFAULTS | FI_MORE)?;
        Ok(Self { flags: Some(flags), ..Self::new(peer, context) })
    }

    pub fn injected(peer: u64) -> Self {
        Self { peer, context: 0, flags: Some(FI_INJECT), silent: true }
    }
}

impl OneSided {
    pub fn new(domain: one_sided::Domain) -> Self {
        Self { context: Some(domain.context()), operations: Slab::new() }
    }

    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        !self.operations.is_empty()
    }

    /// Waits for the operations under way, and reports none of them.
    pub fn close(&mut self) {
        self.context = None;
        self.operations.clear();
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
        start: impl Fn(&mut one_sided::Context, Peer, Part, Notify) -> halyard::Result<()>,
    ) -> Result {
        let peer = self.addresses.peer(call.peer)?;
        let reported =
            if call.silent { 0 } else { self.transmit.flags(call.flags) & FI_COMPLETION };
        let OneSided { context, operations } = &mut self.one_sided;
        let context = context.as_mut().ok_or(Errno(FI_EOPBADSTATE))?;
        let (notify, mut parts_left) = (Notify::completion(operations.vacant_key() as u64), 0);
        let started =
            parts.try_for_each(|part| start(context, peer, part, notify).map(|()| parts_left += 1));
        let (flags, failure) = (kind | reported, started.err());
        let operation = Operation { context: call.context, flags, parts_left, failure };
        if parts_left == 0 {
            self.finish_one_sided(operation);
        } else {
            operations.insert(operation);
        }
        Ok(())
    }

    #[inline(never)]
    pub fn collect_one_sided(&mut self) {
        self.one_sided.context.as_mut().map(one_sided::Context::progress);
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
        match operation.failure {
            Some(error) => self.fail(entry, error.into()),
            None => self.succeed(entry),
        }
    }
}
