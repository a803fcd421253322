//! The operations of reductions, on arrays of each type. Integers wrap.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

/// Combines each element of the slice with its match in the array, which is as long.
pub type Fold = unsafe fn(&mut [u8], *const u8);

/// A type with sums and products.
pub trait Number: Copy {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($plus:ident, $times:ident: $($number:ty),*) => {$(
        impl Number for $number {
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            fn times(self, other: Self) -> Self {
                self.$times(other)
            }
        }
    )*};
}

numbers!(wrapping_add, wrapping_mul: i8, i16, i32, i64, u8, u16, u32, u64);
numbers!(add, mul: f32, f64);

/// C's `_Complex`: the real part, then the imaginary.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Complex<T>(T, T);

impl<T: Copy + Add<Output = T> + Sub<Output = T> + Mul<Output = T>> Number for Complex<T> {
    fn plus(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1)
    }

    fn times(self, other: Self) -> Self {
        Self(self.0 * other.0 - self.1 * other.1, self.0 * other.1 + self.1 * other.0)
    }
}

macro_rules! folds {
    ($($name:ident<$bound:path> = $combine:expr;)*) => {$(
        /// A [`Fold`].
        pub unsafe fn $name<T: Copy + $bound>(result: &mut [u8], other: *const u8) {
            let count = result.len() / size_of::<T>();
            let (result, other) = (result.as_mut_ptr().cast::<T>(), other.cast::<T>());
            let combine: fn(T, T) -> T = $combine;
            for index in 0..count {
                // SAFETY: both arrays have `count` elements.
                unsafe {
                    let (result, other) = (result.add(index), other.add(index));
                    result.write_unaligned(combine(result.read_unaligned(), other.read_unaligned()));
                }
            }
        }
    )*};
}

folds! {
    and<BitAnd<Output = T>> = T::bitand;
    or<BitOr<Output = T>> = T::bitor;
    xor<BitXor<Output = T>> = T::bitxor;
    max<PartialOrd> = |ours, theirs| if ours < theirs { theirs } else { ours };
    min<PartialOrd> = |ours, theirs| if theirs < ours { theirs } else { ours };
    sum<Number> = T::plus;
    product<Number> = T::times;
}
