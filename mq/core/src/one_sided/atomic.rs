//! Atomic operations, and the one place that runs them on the processor.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use halyard_hal::{Operation, Result};

/// An atomic operation on a [`Word`]. Each yields the word's earlier value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Leaves the word as it is.
    Load,
    /// Adds, wrapping around, which serves signed numbers too.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Stores the value.
    Swap(W),
    /// Stores `new` if the word equals `expected`.
    CompareSwap {
        /// The value that the word must have.
        expected: W,
        /// The value that it gets then.
        new: W,
    },
}

impl<W> Atomic<W> {
    #[inline(always)]
    fn map<V>(self, convert: impl Fn(W) -> V) -> Atomic<V> {
        match self {
            Self::Load => Atomic::Load,
            Self::Add(value) => Atomic::Add(convert(value)),
            Self::And(value) => Atomic::And(convert(value)),
            Self::Or(value) => Atomic::Or(convert(value)),
            Self::Xor(value) => Atomic::Xor(convert(value)),
            Self::Swap(value) => Atomic::Swap(convert(value)),
            Self::CompareSwap { expected, new } => {
                Atomic::CompareSwap { expected: convert(expected), new: convert(new) }
            }
        }
    }
}

impl<W: Word> Atomic<W> {
    /// Runs on the processor, as for memory behind [`Remote::pointer`](super::Remote::pointer), and
    /// returns the word's earlier value.
    ///
    /// # Safety
    /// `word` is writable and aligned.
    #[inline(always)]
    pub unsafe fn apply(self, word: *mut W) -> W {
        let (atomic, mut earlier) = (AnyAtomic::new(self), W::default());
        // SAFETY: the caller's promise, and `earlier` has the word's width.
        unsafe { atomic.deliver(atomic.run(word.cast()), (&raw mut earlier).cast()) };
        earlier
    }
}

/// `u32` or `u64`.
pub trait Word: Copy + Default + Into<u64> + sealed::Sealed {}

impl Word for u32 {}
impl Word for u64 {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for u32 {}
    impl Sealed for u64 {}
}

/// An [`Atomic`] whose width is known only at run time.
#[derive(Clone, Copy, Debug)]
pub(super) struct AnyAtomic {
    pub operation: Atomic<u64>,
    pub wide: bool,
}

macro_rules! run {
    ($word:expr, $operation:expr) => {
        match $operation {
            Atomic::Load => $word.load(SeqCst),
            Atomic::Add(value) => $word.fetch_add(value, SeqCst),
            Atomic::And(value) => $word.fetch_and(value, SeqCst),
            Atomic::Or(value) => $word.fetch_or(value, SeqCst),
            Atomic::Xor(value) => $word.fetch_xor(value, SeqCst),
            Atomic::Swap(value) => $word.swap(value, SeqCst),
            Atomic::CompareSwap { expected, new } => {
                $word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|seen| seen)
            }
        }
    };
}

impl AnyAtomic {
    #[inline(always)]
    pub fn new<W: Word>(operation: Atomic<W>) -> Self {
        Self { operation: operation.map(W::into), wide: size_of::<W>() == 8 }
    }

    #[inline(always)]
    pub fn width(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    /// Runs on `word`, and returns its earlier value.
    ///
    /// # Safety
    /// `word` is writable and aligned for this width.
    #[inline(always)]
    pub unsafe fn run(&self, word: *mut u8) -> u64 {
        if self.wide {
            // SAFETY: the caller's promise.
            let word = unsafe { AtomicU64::from_ptr(word.cast()) };
            run!(word, self.operation)
        } else {
            // SAFETY: the caller's promise.
            let word = unsafe { AtomicU32::from_ptr(word.cast()) };
            run!(word, self.operation.map(|value| value as u32)).into()
        }
    }

    /// The operation and its operands, if it is one that NICs have.
    #[inline]
    pub fn as_transfer(&self) -> Option<(Operation, [u64; 2])> {
        match self.operation {
            _ if !self.wide => None,
            Atomic::Load => Some((Operation::FetchAdd, [0; 2])),
            Atomic::Add(value) => Some((Operation::FetchAdd, [value, 0])),
            Atomic::CompareSwap { expected, new } => {
                Some((Operation::CompareSwap, [new, expected]))
            }
            _ => None,
        }
    }

    /// Runs on the word at `address` by means of `compare_swap`, which acts on the 64 bits that
    /// hold it and gives what it found there. Returns the word's earlier value.
    pub fn by_swapping(
        &self,
        address: u64,
        mut compare_swap: impl FnMut(u64, u64) -> Result<u64>,
    ) -> Result<u64> {
        let mut guess = None;
        loop {
            let (old, mut new) = (guess.unwrap_or(0), AtomicU64::new(guess.unwrap_or(0)));
            // SAFETY: the address is aligned for this width, so the word lies within `new`.
            let earlier = unsafe { self.run(new.as_ptr().cast::<u8>().add(address as usize % 8)) };
            let new = *new.get_mut();
            if guess == Some(new) || *guess.insert(compare_swap(old, new)?) == old {
                return Ok(earlier);
            }
        }
    }

    /// Stores a fetched value at `result`, unless that is null.
    ///
    /// # Safety
    /// `result` is null, or writable for this width.
    #[inline(always)]
    pub unsafe fn deliver(&self, value: u64, result: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match (result.is_null(), self.wide) {
                (true, _) => {}
                (false, true) => result.cast::<u64>().write_unaligned(value),
                (false, false) => result.cast::<u32>().write_unaligned(value as u32),
            }
        }
    }
}
