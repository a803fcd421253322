//! Checks and conversions for what C passes: pointers, buffers, text, timeouts and growing structs.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;
use std::{ptr, slice};

use halyard::raw::{Buffer, Span};
use halyard::{Deadline, ErrorKind};
use libc::iovec;

use crate::status::{Result, failure, invalid};

/// Where a call leaves a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Refuses a null for the argument `name`.
#[inline(always)]
pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| invalid(format_args!("`{name}` is null")))
}

/// Refuses flags other than `known`, and says whether any is set.
#[inline(always)]
pub fn flag(flags: u64, known: u64) -> Result<bool> {
    if flags & !known != 0 {
        return Err(invalid(format_args!("unknown flags {:#x}", flags & !known)));
    }
    Ok(flags != 0)
}

/// `halyard_timeout`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Timeout(i64);

impl Timeout {
    /// Whether the call is to look once, and not wait.
    pub fn is_zero(self) -> bool {
        self.0 == 0
    }
}

impl From<Timeout> for Deadline {
    #[inline(always)]
    fn from(Timeout(nanoseconds): Timeout) -> Self {
        u64::try_from(nanoseconds).map_or(Self::NEVER, |time| Duration::from_nanos(time).into())
    }
}

/// A buffer, which may be null only if it is empty.
#[inline(always)]
pub fn span(address: *const c_void, length: usize) -> Result<Span> {
    if length > isize::MAX as usize || (address.is_null() && length > 0) {
        return Err(invalid(format_args!("no buffer of {length} bytes can be at {address:p}")));
    }
    Ok(Span::new(address.cast(), length))
}

/// An array that the call reads.
///
/// # Safety
/// `first` is null, or starts `count` readable items that nothing changes during `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(first: *const T, count: usize) -> Result<&'a [T]> {
    span(first.cast(), count.saturating_mul(size_of::<T>()))?;
    // SAFETY: the caller's promise; and it is not null, nor too long.
    Ok(if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } })
}

/// An array that the call fills.
///
/// # Safety
/// `first` is null, or starts `count` writable items that nothing else uses during `'a`.
pub unsafe fn room<'a, T>(first: *mut T, count: usize) -> Result<&'a mut [MaybeUninit<T>]> {
    span(first.cast(), count.saturating_mul(size_of::<T>()))?;
    // SAFETY: the caller's promise; and it is not null, nor too long.
    Ok(if count == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(first.cast(), count) } })
}

/// The parts as one buffer.
///
/// # Safety
/// As for [`array()`], and each part is valid for as long as the buffer is used.
pub unsafe fn vector(parts: *const iovec, count: usize) -> Result<Buffer> {
    // SAFETY: the caller's promise.
    unsafe {
        let spans = array(parts, count)?.iter().map(|part| span(part.iov_base, part.iov_len));
        let spans = spans.collect::<Result<Vec<_>>>()?;
        let total = spans.iter().try_fold(0isize, |sum, it| sum.checked_add_unsigned(it.len()));
        total.ok_or_else(|| invalid("the parts add up to more than any buffer can hold"))?;
        Ok(Buffer::vector(&spans))
    }
}

/// The UTF-8 text of the argument `name`.
///
/// # Safety
/// `text` is null, or a C string that lives for `'a`.
pub unsafe fn read_text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    required((!text.is_null()).then_some(()), name)?;
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_str().map_err(|_| invalid(format_args!("`{name}` is not UTF-8: {text:?}")))
}

/// Writes `value` as a C string if it fits in `size`, and leaves there the size that it needs.
///
/// # Safety
/// `text` is null, or has `size` writable bytes.
pub unsafe fn write_text(value: &str, text: *mut c_char, size: Option<&mut usize>) -> Result<()> {
    let needed = value.len() + 1;
    let given = std::mem::replace(required(size, "room")?, needed);
    if given < needed {
        let message = format_args!("the text needs {needed} bytes, and has room for {given}");
        return Err(failure(ErrorKind::Limit, message));
    }
    // SAFETY: the caller's promise.
    let room = unsafe { room(text.cast::<u8>(), needed) }?;
    room.iter_mut().zip(value.bytes().chain([0])).for_each(|(place, byte)| _ = place.write(byte));
    Ok(())
}

/// The caller's size of a struct that starts with it. A newer header's may be larger than ours.
///
/// # Safety
/// `pointer` is null, or points to such a struct.
#[inline(always)]
pub unsafe fn stated_size<T>(pointer: *const T, name: &str) -> Result<usize> {
    // SAFETY: the caller's promise.
    let size = *required(unsafe { pointer.cast::<usize>().as_ref() }, name)?;
    if size < size_of::<T>() || size > 4096 {
        return Err(invalid(format_args!("the size of `{name}` is {size}; set it by sizeof")));
    }
    Ok(size)
}

/// Reads a struct that starts with its size. Fields that only a newer header has must be zero.
///
/// # Safety
/// As for [`stated_size`], and any bytes are a valid `T`.
#[inline(always)]
pub unsafe fn read_sized<T>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe {
        let newer = stated_size(pointer, name)? - size_of::<T>();
        if array(pointer.add(1).cast::<u8>(), newer)?.iter().any(|&byte| byte != 0) {
            let message = format_args!("`{name}` sets fields that need a newer libhalyard");
            return Err(failure(ErrorKind::Unsupported, message));
        }
        Ok(ptr::read(pointer))
    }
}

/// Like [`read_sized`], where a null stands for a struct of zeros.
///
/// # Safety
/// As for [`read_sized`].
#[inline(always)]
pub unsafe fn read_optional<T>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe { if pointer.is_null() { Ok(std::mem::zeroed()) } else { read_sized(pointer, name) } }
}

/// `bytes` and then zeros, for an opaque struct that leaves its contents room to grow.
pub fn padded<const USED: usize, const ROOM: usize>(bytes: [u8; USED]) -> [u8; ROOM] {
    const { assert!(USED <= ROOM) };
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}
