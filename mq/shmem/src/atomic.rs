//! Atomics. Each of the standard's types travels as the unsigned word that has its bits.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU32, AtomicU64};

use halyard::one_sided::{Atomic, Notify, Word};

use crate::call::Call;
use crate::context::ContextHandle;
use crate::segment::{Place, Reach, count_mapped};
use crate::transfer::Route;

/// A type that atomics act on.
pub trait Operand: Copy {
    /// The word of its size.
    type Word: Word;
    /// Its bits.
    fn word(self) -> Self::Word;
    /// The value with these bits.
    fn from_word(word: Self::Word) -> Self;
}

macro_rules! operands {
    ($word:ty: $($operand:ty),*) => {$(
        impl Operand for $operand {
            type Word = $word;

            #[inline(always)]
            fn word(self) -> $word {
                <$word>::from_ne_bytes(self.to_ne_bytes())
            }

            #[inline(always)]
            fn from_word(word: $word) -> Self {
                Self::from_ne_bytes(word.to_ne_bytes())
            }
        }
    )*};
}

operands!(u32: i32, u32, f32);
operands!(u64: i64, u64, f64);

/// As [`ContextHandle::mapped`], for an aligned word.
#[inline(always)]
pub fn mapped<W>(context: ContextHandle, address: *const W, pe: c_int) -> Option<*mut W> {
    context
        .mapped(address.cast(), size_of::<W>(), pe)
        .filter(|_| address.is_aligned())
        .map(<*mut u8>::cast)
}

/// Runs `operation` on a mapped and aligned word, for a caller who does not want its earlier value.
/// A swap is then a store, which does not wait for the cache line.
#[inline(always)]
pub unsafe fn apply_unseen<W: Word>(word: *mut W, operation: Atomic<W>) {
    // SAFETY: the caller's promise.
    unsafe {
        // Release: whoever sees a signal must also see the data before it.
        match (operation, size_of::<W>()) {
            (Atomic::Swap(new), 8) => AtomicU64::from_ptr(word.cast()).store(new.into(), Release),
            (Atomic::Swap(new), _) => {
                AtomicU32::from_ptr(word.cast()).store(new.into() as u32, Release);
            }
            _ => _ = operation.apply(word),
        }
    }
}

impl Route {
    /// Runs `operation` on the aligned word at `on`, and returns its earlier value.
    pub fn fetch<W: Word>(self, on: Place, operation: Atomic<W>) -> W {
        match on.reach(self.call, self.pe, size_of::<W>()) {
            // SAFETY: the place is in a mapped segment.
            Reach::Mapped(word) => unsafe { operation.apply(word.cast()) },
            Reach::Remote(on) => {
                self.context.run(self.call, self.pe, |stream| stream.fetch_atomic(on, operation))
            }
        }
    }

    /// Starts `operation` on the aligned word at `on`.
    #[inline]
    pub fn update<W: Word>(self, on: Place, operation: Atomic<W>) {
        match on.reach(self.call, self.pe, size_of::<W>()) {
            // SAFETY: the place is in a mapped segment.
            Reach::Mapped(word) => unsafe { apply_unseen(word.cast(), operation) },
            Reach::Remote(on) => {
                self.context.run(self.call, self.pe, |stream| stream.atomic(on, operation));
            }
        }
    }
}

/// Checks the arguments of an atomic that the fast path turned down.
fn resolve<W: Word>(
    call: Call,
    context: ContextHandle,
    address: *const W,
    pe: c_int,
    operation: Atomic<W>,
) -> (Route, Place) {
    let name = if matches!(operation, Atomic::Load) { "source" } else { "dest" };
    (Route::checked(call, context, pe), Place::of_words(call, name, address, 1))
}

/// Keeps what is rare out of the function that it is in.
#[cold]
#[inline(never)]
fn out_of_line<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// An atomic that returns the earlier value.
#[inline(always)]
pub fn fetch<T: Operand>(
    call: Call,
    context: ContextHandle,
    address: *const T,
    pe: c_int,
    operation: Atomic<T::Word>,
) -> T {
    let Some(word) = mapped(context, address.cast(), pe) else {
        return T::from_word(out_of_line(move || {
            let (route, place) = resolve(call, context, address.cast(), pe, operation);
            route.fetch(place, operation)
        }));
    };
    count_mapped(size_of::<T>());
    // SAFETY: the word is mapped and aligned.
    T::from_word(unsafe { operation.apply(word) })
}

/// An atomic that returns nothing.
#[inline(always)]
pub fn update<T: Operand>(
    call: Call,
    context: ContextHandle,
    address: *const T,
    pe: c_int,
    operation: Atomic<T::Word>,
) {
    let Some(word) = mapped(context, address.cast(), pe) else {
        return out_of_line(move || {
            let (route, place) = resolve(call, context, address.cast(), pe, operation);
            route.update(place, operation);
        });
    };
    // SAFETY: the word is mapped and aligned.
    unsafe { apply_unseen(word, operation) };
    count_mapped(size_of::<T>());
}

/// An atomic that stores the earlier value at `result` by the next quiet.
#[inline(never)]
pub unsafe fn fetch_later<T: Operand>(
    call: Call,
    context: ContextHandle,
    result: *mut T,
    address: *const T,
    pe: c_int,
    operation: Atomic<T::Word>,
) {
    call.require("fetch", result);
    let result = result.cast::<T::Word>();
    // SAFETY: the program lends `result`, and a mapped word was checked.
    unsafe {
        if let Some(word) = mapped(context, address.cast(), pe) {
            count_mapped(size_of::<T>());
            return result.write_unaligned(operation.apply(word));
        }
        let (route, place) = resolve(call, context, address.cast(), pe, operation);
        match place.reach(call, route.pe, size_of::<T>()) {
            Reach::Mapped(word) => result.write_unaligned(operation.apply(word.cast())),
            Reach::Remote(on) => context.run(call, route.pe, |stream| {
                stream.start_atomic(on, operation, result, Notify::NONE)
            }),
        }
    }
}
