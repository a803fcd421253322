//! The record that a kernel leaves of its rank's first failed call.

use std::fmt;

use halyard::ErrorKind;

/// Why a call in a kernel failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Its deadline passed.
    TimedOut = 1,
    /// The host aborted it.
    Aborted,
    /// The rank that it needed has died or closed.
    PeerLost,
    /// A rank, index, range or alignment is wrong.
    Invalid,
    /// The kernel was compiled without the route to that rank.
    NoRoute,
    /// The route could not carry out an operation.
    Failed,
}

/// What a failed call was waiting for, or could not use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    /// The signal [`Fault::index`].
    Signal,
    /// The offset [`Fault::index`] in a window.
    Address,
    /// The counter [`Fault::index`].
    Counter,
    /// A barrier.
    Barrier,
    /// Room in a queue.
    Room,
    /// The completion of earlier operations.
    Completion,
    /// The caller's own condition.
    Condition,
    /// The context [`Fault::index`].
    Context,
}

/// The first call that failed in a rank's kernels. It displays as a sentence.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Fault {
    status: u32,
    subject: u32,
    pub(crate) rank: i32,
    peer: i32,
    context: u32,
    window: u32,
    index: u64,
    expected: u64,
    seen: u64,
}

impl Fault {
    /// Why it failed.
    pub fn status(&self) -> Status {
        use Status::*;
        let known = [TimedOut, Aborted, PeerLost, Invalid, NoRoute];
        known.into_iter().find(|&status| status as u32 == self.status).unwrap_or(Failed)
    }

    /// What it was waiting for, or could not use.
    pub fn subject(&self) -> Subject {
        use Subject::*;
        let known = [Signal, Address, Counter, Barrier, Room, Completion, Condition];
        known.get(self.subject as usize).copied().unwrap_or(Context)
    }

    /// The rank that was awaited or addressed, if the call named one.
    pub fn peer(&self) -> Option<usize> {
        self.peer.try_into().ok()
    }

    /// The number of the signal, counter or context, or the offset in the window.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// The value awaited. For an invalid call, the bytes asked for.
    pub fn expected(&self) -> u64 {
        self.expected
    }

    /// The value last seen. For an invalid call, the limit.
    pub fn seen(&self) -> u64 {
        self.seen
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        match self.status() {
            Status::TimedOut | Status::Aborted => ErrorKind::TimedOut,
            Status::PeerLost => ErrorKind::PeerLost,
            Status::Invalid => ErrorKind::Invalid,
            Status::NoRoute => ErrorKind::Unreachable,
            Status::Failed => ErrorKind::System,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, peer, context, window, index, expected, seen, .. } = self;
        let subject = match self.subject() {
            Subject::Signal => format!("signal {index}"),
            Subject::Address => format!("offset {index} of window {window}"),
            Subject::Counter => format!("counter {index}"),
            Subject::Barrier => "a barrier".into(),
            Subject::Room => "room in its queue".into(),
            Subject::Completion => "earlier operations".into(),
            Subject::Condition => "a condition".into(),
            Subject::Context => format!("context {index}"),
        };
        let with = |word| if *peer == -1 { String::new() } else { format!(" {word} rank {peer}") };
        let (from, at) = (with("from"), with("at"));
        let values = format!("expected {expected}, saw {seen}");
        write!(f, "a kernel of rank {rank}, in context {context}, ")?;
        match (self.status(), self.subject()) {
            (Status::TimedOut, _) => write!(f, "timed out waiting for {subject}{from}: {values}"),
            (Status::Aborted, _) => write!(f, "was aborted waiting for {subject}{from}: {values}"),
            (Status::PeerLost, Subject::Completion) => write!(f, "had operations{at}, now lost"),
            (Status::PeerLost, _) => write!(f, "waited for {subject}{from}, now lost: {values}"),
            (Status::Invalid, Subject::Barrier) => write!(f, "is not in the team of its barrier"),
            (Status::Invalid, Subject::Completion) => write!(f, "used a freed window{at}"),
            (Status::Invalid, Subject::Address) => write!(
                f,
                "cannot use {expected} bytes at {subject}{at}: check the rank, the alignment, and \
                 the window's size of {seen}"
            ),
            (Status::Invalid, _) => write!(f, "cannot use {subject}{at}: each rank has {seen}"),
            (Status::NoRoute, _) => write!(f, "lacks the route for an operation{at}"),
            (Status::Failed, _) => write!(f, "had an operation fail{at}"),
        }
    }
}
