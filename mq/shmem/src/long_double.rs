//! C's `long double`, by way of `long_double.c`.

use std::cmp::Ordering;
use std::ffi::c_int;

use crate::call::Call;
use crate::context::ContextHandle;
use crate::fold::Number;
use crate::transfer::{get_one, put_one};

/// The bytes of a `long double`.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct LongDouble([u8; 16]);

unsafe extern "C" {
    safe fn halyard_long_double_add(left: &mut LongDouble, right: &LongDouble);
    safe fn halyard_long_double_multiply(left: &mut LongDouble, right: &LongDouble);
    safe fn halyard_long_double_compare(left: &LongDouble, right: &LongDouble) -> c_int;
}

impl Number for LongDouble {
    fn plus(mut self, other: Self) -> Self {
        halyard_long_double_add(&mut self, &other);
        self
    }

    fn times(mut self, other: Self) -> Self {
        halyard_long_double_multiply(&mut self, &other);
        self
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let sign = halyard_long_double_compare(self, other);
        (sign < 2).then(|| sign.cmp(&0))
    }
}

#[unsafe(no_mangle)]
extern "C" fn halyard_long_double_put(
    context: Option<&ContextHandle>,
    dest: *mut LongDouble,
    value: &LongDouble,
    pe: c_int,
) {
    match context {
        Some(&context) => put_one(Call(&"shmem_ctx_longdouble_p"), context, dest, *value, pe),
        None => put_one(Call(&"shmem_longdouble_p"), ContextHandle::DEFAULT, dest, *value, pe),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_long_double_get(
    context: Option<&ContextHandle>,
    value: *mut LongDouble,
    source: *const LongDouble,
    pe: c_int,
) {
    // SAFETY: any bytes will do, and the C side passes its own variable.
    unsafe {
        value.write(match context {
            Some(&context) => get_one(Call(&"shmem_ctx_longdouble_g"), context, source, pe),
            None => get_one(Call(&"shmem_longdouble_g"), ContextHandle::DEFAULT, source, pe),
        });
    }
}

/// Exports names that jump to a C function with the registers untouched, since a Rust library
/// exports only what Rust defines.
macro_rules! written_in_c {
    ($($name:ident),* => $target:ident) => {
        unsafe extern "C" {
            fn $target();
        }
        $(
            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            unsafe extern "C" fn $name() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!("jmp {}", sym $target);
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!("b {}", sym $target);
            }
        )*
    };
}

pub(crate) use written_in_c;
