//! How the end of an operation is made known. No failure goes unreported.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use halyard_hal::{Error, Peer, Result};

/// Counts operations as their contexts complete them. Clones share the counts.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    done: AtomicU64,
    failed: AtomicU64,
}

impl Counter {
    /// How many have succeeded.
    #[inline]
    pub fn done(&self) -> u64 {
        self.0.done.load(Acquire)
    }

    /// How many have failed.
    #[inline]
    pub fn failed(&self) -> u64 {
        self.0.failed.load(Acquire)
    }
}

/// The end of an operation that asked for one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The word given in its [`Notify`].
    pub context: u64,
    /// Its target.
    pub peer: Peer,
    /// How it ended.
    pub result: Result<()>,
}

/// Who hears when a nonblocking operation has taken effect at its target, or failed.
#[derive(Clone, Copy, Debug)]
pub struct Notify<'a> {
    pub(super) audience: Audience,
    pub(super) counter: Option<&'a Counter>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Audience {
    Quiet,
    Always(u64),
    OnFailure(u64),
    /// The blocking call that started it.
    Caller,
}

impl Notify<'_> {
    /// No [`Completion`]. The next [`quiet`](super::Context::quiet) returns a failure.
    pub const NONE: Self = Self { audience: Audience::Quiet, counter: None };
    pub(super) const CALLER: Self = Self { audience: Audience::Caller, counter: None };

    /// One [`Completion`] with this word, perhaps at once.
    #[inline]
    pub const fn completion(context: u64) -> Self {
        Self { audience: Audience::Always(context), counter: None }
    }

    /// A [`Completion`] with this word only if the operation fails.
    #[inline]
    pub const fn failure(context: u64) -> Self {
        Self { audience: Audience::OnFailure(context), counter: None }
    }

    /// Adds one to `counter` as well.
    #[inline]
    pub const fn counting(self, counter: &Counter) -> Notify<'_> {
        Notify { audience: self.audience, counter: Some(counter) }
    }
}

/// What a context has yet to tell its owner.
#[derive(Debug, Default)]
pub(super) struct Reports {
    pub completions: VecDeque<Completion>,
    /// The first failure since the last quiet that nobody else hears of.
    pub for_quiet: Option<Error>,
    /// The failure of the blocking call in progress.
    pub for_caller: Option<Error>,
}

impl Reports {
    #[inline(always)]
    pub fn finish(&mut self, notify: Notify<'_>, peer: Peer, result: Result<()>) {
        if let Some(Counter(counts)) = notify.counter {
            // Release: whoever sees the count must also see what a get fetched.
            if result.is_ok() { &counts.done } else { &counts.failed }.fetch_add(1, Release);
        }
        match (notify.audience, result) {
            (Audience::Always(context), result)
            | (Audience::OnFailure(context), result @ Err(_)) => {
                self.completions.push_back(Completion { context, peer, result });
            }
            (Audience::Quiet, Err(error)) => _ = self.for_quiet.get_or_insert(error),
            (Audience::Caller, Err(error)) => self.for_caller = Some(error),
            (_, Ok(())) => {}
        }
    }
}
