//! Atomics on 32- and 64-bit words.

use halyard::one_sided::Atomic;
use halyard_ffi::arguments::Out;
use halyard_ffi::handles::Handle;
use halyard_ffi::status::{Result, Status, invalid};

use super::context::ContextHandle;
use super::notify::{CNotify, read_notify};

/// The atomic for a `halyard_operation`.
#[inline(always)]
pub fn atomic<W>(operation: u32, operand: W, expected: W) -> Result<Atomic<W>> {
    Ok(match operation {
        0 => Atomic::Load,
        1 => Atomic::Add(operand),
        2 => Atomic::And(operand),
        3 => Atomic::Or(operand),
        4 => Atomic::Xor(operand),
        5 => Atomic::Swap(operand),
        6 => Atomic::CompareSwap { expected, new: operand },
        _ => return Err(invalid(format_args!("unknown atomic operation {operation}"))),
    })
}

/// Defines a blocking and a nonblocking atomic on a `$word`.
macro_rules! atomics {
    ($blocking:ident, $nonblocking:ident, $word:ty) => {
        #[unsafe(no_mangle)]
        extern "C" fn $blocking(
            context: ContextHandle,
            remote: Handle,
            offset: usize,
            operation: u32,
            operand: $word,
            expected: $word,
            earlier: Out<'_, $word>,
        ) -> Status {
            context.call_at(remote, offset, |context, on| {
                let atomic = atomic(operation, operand, expected)?;
                match earlier {
                    Some(earlier) => _ = earlier.write(context.fetch_atomic(on, atomic)?),
                    None => context.atomic(on, atomic)?,
                }
                Ok(())
            })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nonblocking(
            context: ContextHandle,
            remote: Handle,
            offset: usize,
            operation: u32,
            operand: $word,
            expected: $word,
            earlier: *mut $word,
            notify: *const CNotify,
        ) -> Status {
            // SAFETY: the header's contract.
            context.call_at(remote, offset, |context, on| unsafe {
                let atomic = atomic(operation, operand, expected)?;
                Ok(context.start_atomic(on, atomic, earlier, read_notify(notify)?)?)
            })
        }
    };
}

atomics!(halyard_atomic32, halyard_start_atomic32, u32);
atomics!(halyard_atomic64, halyard_start_atomic64, u64);
