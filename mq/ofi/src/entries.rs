//! Completion entries, and their way from an endpoint into the program's array.
//!
//! They wait in a list that grows as needed and keeps failures in line with successes. While that
//! list is empty, a message's entry goes from the engine straight to the program.

use std::collections::VecDeque;
use std::mem::offset_of;

use halyard::{Error, Peer};

use crate::abi::*;
use crate::boundary::Errno;
use crate::state::State;

/// In an entry's flags, where libfabric has no flag: its failure is in `Entries::failures`.
const FAILED: u64 = 1;

#[derive(Clone, Copy)]
pub struct Entry {
    pub context: Context,
    pub flags: u64,
    pub length: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
    pub source: Peer,
}

impl Entry {
    /// The entry of an operation that received no message.
    #[inline(always)]
    pub fn new(context: Context, flags: u64) -> Self {
        let source = Peer::from_number(Peer::LIMIT);
        Self { context, flags, length: 0, buffer: 0, data: 0, tag: 0, source }
    }

    /// Its flags, without those that only the provider uses.
    #[inline(always)]
    pub fn public_flags(&self) -> u64 {
        self.flags & !(FI_COMPLETION | FAILED)
    }
}

pub struct Failure {
    pub error: Errno,
    /// Bytes of a message that did not fit.
    pub overflow: usize,
    pub cause: Option<Error>,
}

impl Failure {
    pub fn new(error: i16) -> Self {
        Self { error: Errno(error), overflow: 0, cause: None }
    }
}

impl From<Error> for Failure {
    fn from(cause: Error) -> Self {
        Self { error: Errno::from(&cause), overflow: 0, cause: Some(cause) }
    }
}

#[derive(Default)]
pub struct Entries {
    entries: VecDeque<Entry>,
    failures: VecDeque<Failure>,
}

impl Entries {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    pub fn push_failure(&mut self, entry: Entry, failure: Failure) {
        self.push(Entry { flags: entry.flags | FAILED, ..entry });
        self.failures.push_back(failure);
    }

    /// The oldest entry, if it is a failure.
    pub fn pop_failure(&mut self) -> Option<(Entry, Failure)> {
        let entry = self.entries.pop_front_if(|entry| entry.flags & FAILED != 0)?;
        Some((entry, self.failures.pop_front()?))
    }
}

/// The program's array of entries, each the first `BYTES` of an `fi_cq_tagged_entry`.
pub struct Array<const BYTES: usize> {
    first: *mut u8,
    room: usize,
    sources: *mut u64,
}

impl<const BYTES: usize> Array<BYTES> {
    /// # Safety
    /// `first` and, unless it is null, `sources` have room for `room` values while this is used.
    #[inline(always)]
    pub unsafe fn new(first: *mut u8, room: usize, sources: *mut u64) -> Self {
        Self { first, room, sources }
    }

    /// Field by field, since a copy with wider moves would stall on the stores that made the entry.
    #[inline(always)]
    fn write(&self, index: usize, entry: &Entry, state: &State) {
        assert!(index < self.room);
        // SAFETY: the arrays have that room, and only fields within `BYTES` are written.
        unsafe {
            let out = self.first.add(index * BYTES).cast::<fi_cq_tagged_entry>();
            (*out).op_context = entry.context;
            if BYTES > offset_of!(fi_cq_tagged_entry, flags) {
                ((*out).flags, (*out).len) = (entry.public_flags(), entry.length);
            }
            if BYTES > offset_of!(fi_cq_tagged_entry, buf) {
                ((*out).buf, (*out).data) = (entry.buffer, entry.data);
            }
            if BYTES > offset_of!(fi_cq_tagged_entry, tag) {
                (*out).tag = entry.tag;
            }
            if !self.sources.is_null() {
                self.sources.add(index).write(state.addresses.source(entry.source));
            }
        }
    }

    /// Takes the successes at the head of the endpoint's `queue`.
    #[inline(always)]
    pub fn fill(&self, state: &mut State, queue: usize) -> Taken {
        if !state.queues[queue].is_empty() || state.has_one_sided_work() {
            return self.fill_from_list(state, queue, 0);
        }
        let mut taken = 0;
        while taken < self.room {
            let Some((entry, unusual)) = state.next_message() else {
                return Taken::or_else(taken, FI_EAGAIN);
            };
            let telling = FI_COMPLETION | FI_MULTI_RECV | FI_DISCARD | state.counted;
            if unusual.is_none()
                && entry.flags & telling == FI_COMPLETION
                && state.queue_for(entry.flags) == queue
            {
                self.write(taken, &entry, state);
                taken += 1;
            } else {
                state.finish_message(entry, unusual);
                break;
            }
        }
        self.fill_from_list(state, queue, taken)
    }

    #[inline(never)]
    fn fill_from_list(&self, state: &mut State, queue: usize, mut taken: usize) -> Taken {
        state.collect();
        while let Some(entry) = state.queues[queue].entries.front() {
            if entry.flags & FAILED != 0 {
                return Taken::or_else(taken, FI_EAVAIL);
            } else if taken == self.room {
                return Taken(taken.cast_signed());
            }
            self.write(taken, entry, state);
            state.queues[queue].entries.pop_front();
            taken += 1;
        }
        Taken::or_else(taken, FI_EAGAIN)
    }
}

/// The result of a read: a count, or a negative error number. It stays in a register, where a
/// `Result` would go through memory and stall each poll.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Taken(isize);

impl Taken {
    pub const NOTHING: Self = Self::or_else(0, FI_EAGAIN);
    pub const BROKEN: Self = Self::or_else(0, FI_EOTHER);

    #[inline(always)]
    const fn or_else(count: usize, error: i16) -> Self {
        Self(if count > 0 { count.cast_signed() } else { -(error as isize) })
    }

    #[inline(always)]
    pub fn succeeded(self) -> bool {
        self.0 >= 0
    }

    /// `None` if the queue was empty.
    pub fn news(self) -> Option<Self> {
        (self != Self::NOTHING).then_some(self)
    }
}
