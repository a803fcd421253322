//! Requests: their pool, the queue of completed ones, and how the engine's completions reach them.
//!
//! Invariant: a request's memory lives as long as its endpoint, and all of it but `endpoint` is
//! touched only under that endpoint's lock.

use std::ops::{Index, IndexMut};
use std::ptr::{self, NonNull};

use halyard::raw::Completion;
use halyard::{Error, Outcome};

use crate::abi::{Counters, Record, UserRequest};
use crate::endpoint::{Endpoint, State};
use crate::error::Code;
use crate::remote::Remote;

const BLOCK_REQUESTS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Free,
    /// A matched probe has found its message.
    Claimed,
    Pending,
    /// Pending, for a blocking send, which no peek may find.
    Blocking,
    /// In the queue of completed requests.
    Queued,
    /// Complete, and in no queue.
    Dequeued,
}

#[repr(C)]
pub struct Request {
    pub user: UserRequest,
    endpoint: *const Endpoint,
    /// The engine's request or claim.
    pub id: u64,
    pub stage: Stage,
    pub receives: bool,
    /// Why it failed.
    pub cause: Option<Error>,
    next: Option<Handle>,
    previous: Option<Handle>,
}

/// `psm2_mq_req_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(NonNull<Request>);

impl Handle {
    #[inline(always)]
    pub fn endpoint<'a>(self) -> &'a Endpoint {
        // SAFETY: programs use a request only while its endpoint is open. The field never changes.
        unsafe { &*(*self.0.as_ptr()).endpoint }
    }

    /// The word that the engine keeps for it.
    #[inline(always)]
    pub fn context(self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    #[inline(always)]
    fn of(completion: &Completion) -> Self {
        let request = ptr::with_exposed_provenance_mut(completion.context as usize);
        // SAFETY: each word that the engine was given is a handle's.
        Self(unsafe { NonNull::new_unchecked(request) })
    }

    pub fn user(self) -> *mut UserRequest {
        self.0.as_ptr().cast()
    }
}

pub struct Requests {
    free: Option<Handle>,
    /// The ends of the queue of completed requests.
    oldest: Option<Handle>,
    newest: Option<Handle>,
    blocks: Vec<Vec<Request>>,
    endpoint: *const Endpoint,
}

impl Index<Handle> for Requests {
    type Output = Request;

    #[inline(always)]
    fn index(&self, handle: Handle) -> &Request {
        // SAFETY: the module's invariant.
        unsafe { handle.0.as_ref() }
    }
}

impl IndexMut<Handle> for Requests {
    #[inline(always)]
    fn index_mut(&mut self, mut handle: Handle) -> &mut Request {
        // SAFETY: the module's invariant.
        unsafe { handle.0.as_mut() }
    }
}

impl Requests {
    pub fn new(endpoint: *const Endpoint) -> Self {
        Self { free: None, oldest: None, newest: None, blocks: Vec::new(), endpoint }
    }

    #[inline(always)]
    pub fn take(&mut self, stage: Stage, receives: bool, record: Record) -> Handle {
        let handle = self.free.unwrap_or_else(|| self.grow());
        self.free = self[handle].next;
        let request = &mut self[handle];
        (request.user.0, request.stage, request.receives) = (record, stage, receives);
        handle
    }

    #[cold]
    fn grow(&mut self) -> Handle {
        let blank = |_| Request {
            user: UserRequest(Record::default(), [0; 4]),
            endpoint: self.endpoint,
            id: 0,
            stage: Stage::Free,
            receives: false,
            cause: None,
            next: None,
            previous: None,
        };
        let mut block: Vec<_> = (0..BLOCK_REQUESTS).map(blank).collect();
        for request in block.iter_mut().rev() {
            request.next = self.free;
            self.free = Some(Handle(request.into()));
        }
        self.blocks.push(block);
        self.free.expect("a block is not empty")
    }

    /// Takes back a request that is in no queue, and has not failed.
    #[inline(always)]
    pub fn recycle(&mut self, handle: Handle) {
        self[handle].next = self.free.replace(handle);
        self[handle].stage = Stage::Free;
    }

    /// Takes back a request that is in no queue, and gives the cause of its failure.
    #[inline(always)]
    pub fn release(&mut self, handle: Handle) -> Option<Error> {
        self.recycle(handle);
        self[handle].cause.take()
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<Handle> {
        self.oldest
    }

    #[inline(always)]
    pub fn enqueue(&mut self, handle: Handle) {
        let previous = self.newest.replace(handle);
        let request = &mut self[handle];
        (request.stage, request.previous, request.next) = (Stage::Queued, previous, None);
        match previous {
            Some(previous) => self[previous].next = Some(handle),
            None => self.oldest = Some(handle),
        }
    }

    #[inline(always)]
    pub fn dequeue(&mut self, handle: Handle) {
        let Request { previous, next, .. } = self[handle];
        self[handle].stage = Stage::Dequeued;
        match previous {
            Some(previous) => self[previous].next = next,
            None => self.oldest = next,
        }
        match next {
            Some(next) => self[next].previous = previous,
            None => self.newest = previous,
        }
    }

    /// Completes a pending request with an error.
    #[cold]
    pub fn fail(&mut self, handle: Handle, error: Error) {
        let request = &mut self[handle];
        (request.user.0.code, request.user.0.received) = (Code::from(&error), 0);
        request.cause = Some(error);
        self.complete(handle);
    }

    #[inline(always)]
    pub fn complete(&mut self, handle: Handle) {
        match self[handle].stage {
            Stage::Blocking => self[handle].stage = Stage::Dequeued,
            _ => self.enqueue(handle),
        }
    }
}

impl Requests {
    /// Completes a request whose message has gone to `remote`, or come from there.
    #[inline(always)]
    fn finish(&mut self, completion: &Completion, remote: &Remote, counters: &mut Counters) {
        let handle = Handle::of(completion);
        if !self[handle].receives {
            return self.complete(handle);
        }
        let record = &mut self[handle].user.0;
        (record.remote, record.tag) = (remote, completion.envelope.tag.into());
        record.length = completion.envelope.length as u32;
        record.received = record.length;
        if record.length > record.capacity {
            (record.code, record.received) = (Code::TRUNCATED, record.capacity);
        }
        counters.posted += 1;
        counters.posted_bytes += u64::from(record.received);
        counters.received_locally += u64::from(remote.local);
        self.enqueue(handle);
    }
}

impl State {
    /// Takes the engine's completions.
    #[inline(always)]
    pub fn collect(&mut self) {
        while self.collect_one() {}
    }

    /// Says whether there was one.
    #[inline(always)]
    pub fn collect_one(&mut self) -> bool {
        let Self { engine, requests, remotes, counters, .. } = self;
        let read = engine.read_completion(
            #[inline(always)]
            |completion| match (&completion.outcome, remotes.get(completion.envelope.peer)) {
                (Outcome::Done, Some(remote)) => {
                    requests.finish(completion, remote, counters);
                    None
                }
                _ => Some(set_aside(completion)),
            },
        );
        let Some(unusual) = read else { return false };
        if let Some(completion) = unusual {
            self.note_unusual(&completion);
        }
        true
    }

    #[cold]
    fn note_unusual(&mut self, completion: &Completion) {
        let (handle, peer) = (Handle::of(completion), completion.envelope.peer);
        match &completion.outcome {
            Outcome::Failed(error) => self.requests.fail(handle, error.clone()),
            Outcome::Cancelled => self.requests.complete(handle),
            _ => {
                let remote = self.remotes.meet(&mut self.engine, peer);
                self.requests.finish(completion, remote, &mut self.counters);
            }
        }
    }
}

#[cold]
fn set_aside(completion: &Completion) -> Box<Completion> {
    Box::new(completion.clone())
}
