//! Waiting for, and testing, comparisons on this PE's own symmetric variables.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicI16, AtomicI32, AtomicI64, AtomicU16, AtomicU32, AtomicU64};

use crate::call::Call;
use crate::constants::*;
use crate::context::ContextHandle;
use crate::segment::Place;
use crate::watch::{Writer, found_nothing, wait};

/// What the `any` calls return when no variable qualifies.
const NONE: usize = usize::MAX;

/// A type that can be waited on.
pub trait Watched: Copy + Ord {
    /// Reads an aligned variable that others write.
    unsafe fn load(variable: *const Self) -> Self;
}

macro_rules! watched {
    ($($plain:ty: $atomic:ty),*) => {$(
        impl Watched for $plain {
            #[inline(always)]
            unsafe fn load(variable: *const Self) -> Self {
                // SAFETY: the caller's promise.
                unsafe { <$atomic>::from_ptr(variable.cast_mut()) }.load(Acquire)
            }
        }
    )*};
}

watched!(i16: AtomicI16, i32: AtomicI32, i64: AtomicI64);
watched!(u16: AtomicU16, u32: AtomicU32, u64: AtomicU64);

/// The outcomes that satisfy a comparison: a bit each for less, equal and greater.
#[derive(Clone, Copy)]
struct Comparison(u8);

impl Comparison {
    #[inline]
    fn new(call: Call, code: c_int) -> Self {
        Self(match code {
            SHMEM_CMP_LT => 0b001,
            SHMEM_CMP_EQ => 0b010,
            SHMEM_CMP_LE => 0b011,
            SHMEM_CMP_GT => 0b100,
            SHMEM_CMP_NE => 0b101,
            SHMEM_CMP_GE => 0b110,
            _ => call.fail(format_args!("cmp is {code}, not one of the SHMEM_CMP_ constants")),
        })
    }

    #[inline(always)]
    fn holds<T: Ord>(self, seen: T, wanted: T) -> bool {
        self.0 >> (seen.cmp(&wanted) as i8 + 1) & 1 == 1
    }
}

/// Checks that `count` variables are symmetric and aligned.
#[inline]
fn check<T>(call: Call, name: &str, first: *const T, count: usize) {
    let (length, me) = (count.saturating_mul(size_of::<T>()), call.world().me as c_int);
    if !first.is_aligned() || ContextHandle::DEFAULT.mapped(first.cast(), length, me).is_none() {
        Place::of_words(call, name, first, count);
    }
}

/// `shmem_wait_until`. Returns the value that satisfied it.
#[inline(never)]
pub fn wait_one<T: Watched>(call: Call, name: &str, variable: *mut T, code: c_int, wanted: T) -> T {
    check(call, name, variable, 1);
    let (comparison, mut seen) = (Comparison::new(call, code), wanted);
    wait(call, Writer::Anyone, || {
        // SAFETY: the variable was checked.
        seen = unsafe { T::load(variable) };
        comparison.holds(seen, wanted)
    });
    seen
}

/// `shmem_test`.
#[inline(never)]
pub fn test_one<T: Watched>(call: Call, variable: *mut T, code: c_int, wanted: T) -> c_int {
    check(call, "ivar", variable, 1);
    // SAFETY: the variable was checked.
    let holds = Comparison::new(call, code).holds(unsafe { T::load(variable) }, wanted);
    tested(call, holds.into(), 0)
}

/// `shmem_signal_fetch`. Programs spin on it as on a test.
pub fn fetch_signal(call: Call, signal: *const u64) -> u64 {
    check(call, "sig_addr", signal, 1);
    found_nothing(call);
    // SAFETY: the variable was checked.
    unsafe { u64::load(signal) }
}

fn tested<R: PartialEq>(call: Call, result: R, nothing: R) -> R {
    if result == nothing {
        found_nothing(call);
    }
    result
}

/// What several variables are compared with.
#[derive(Clone, Copy)]
pub enum Against<T> {
    /// One value.
    Same(T),
    /// An array with a value for each.
    Each(*const T),
}

/// A comparison on each of an array's variables, save those that a status array excludes.
pub struct Conditions<T> {
    call: Call,
    variables: *const T,
    count: usize,
    status: *const c_int,
    comparison: Comparison,
    against: Against<T>,
}

impl<T: Watched> Conditions<T> {
    /// Checks the arguments, which must outlive the result.
    #[inline(never)]
    pub unsafe fn new(
        call: Call,
        variables: *const T,
        count: usize,
        status: *const c_int,
        code: c_int,
        against: Against<T>,
    ) -> Self {
        if count > 0 {
            check(call, "ivars", variables, count);
            if let Against::Each(values) = against {
                call.require("cmp_values", values);
            }
        }
        Self { call, variables, count, status, comparison: Comparison::new(call, code), against }
    }

    /// The variables that count, going round from `first`.
    fn included(&self, first: usize) -> impl Iterator<Item = usize> {
        // SAFETY: a status array has an entry for each variable.
        let counts =
            |&index: &usize| self.status.is_null() || unsafe { *self.status.add(index) } == 0;
        (first..self.count).chain(0..first).filter(counts)
    }

    fn holds(&self, index: usize) -> bool {
        // SAFETY: both arrays have `count` entries, and the variables were checked.
        unsafe {
            let wanted = match self.against {
                Against::Same(value) => value,
                Against::Each(values) => values.add(index).read_unaligned(),
            };
            self.comparison.holds(T::load(self.variables.add(index)), wanted)
        }
    }

    /// Starts at a random place: the standard promises each satisfied variable its turn.
    fn any(&self) -> usize {
        thread_local! {
            static SEED: Cell<u64> = const { Cell::new(0) };
        }
        SEED.set(SEED.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        let first = ((u128::from(SEED.get()) * self.count as u128) >> 64) as usize;
        self.included(first).find(|&index| self.holds(index)).unwrap_or(NONE)
    }

    unsafe fn some(&self, indices: *mut usize) -> usize {
        let satisfied = self.included(0).filter(|&index| self.holds(index));
        satisfied.fold(0, |found, index| {
            self.call.require("indices", indices);
            // SAFETY: the program's array has room for every variable's index.
            unsafe { indices.add(found).write(index) };
            found + 1
        })
    }

    /// Looks until it finds something other than `nothing`, unless no variable counts.
    fn wait_for(&self, nothing: usize, look: impl Fn() -> usize) -> usize {
        let mut found = nothing;
        if self.included(0).next().is_some() {
            wait(self.call, Writer::Anyone, || {
                found = look();
                found != nothing
            });
        }
        found
    }

    /// `shmem_wait_until_all`.
    #[inline(never)]
    pub fn wait_all(&self) {
        self.included(0).for_each(|index| wait(self.call, Writer::Anyone, || self.holds(index)));
    }

    /// `shmem_wait_until_any`.
    #[inline(never)]
    pub fn wait_any(&self) -> usize {
        self.wait_for(NONE, || self.any())
    }

    /// `shmem_wait_until_some`.
    #[inline(never)]
    pub unsafe fn wait_some(&self, indices: *mut usize) -> usize {
        // SAFETY: the program's promise.
        self.wait_for(0, || unsafe { self.some(indices) })
    }

    /// `shmem_test_all`.
    #[inline(never)]
    pub fn test_all(&self) -> c_int {
        tested(self.call, self.included(0).all(|index| self.holds(index)).into(), 0)
    }

    /// `shmem_test_any`.
    #[inline(never)]
    pub fn test_any(&self) -> usize {
        tested(self.call, self.any(), NONE)
    }

    /// `shmem_test_some`.
    #[inline(never)]
    pub unsafe fn test_some(&self, indices: *mut usize) -> usize {
        // SAFETY: the program's promise.
        tested(self.call, unsafe { self.some(indices) }, 0)
    }
}
