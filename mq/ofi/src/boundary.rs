//! What crosses between C and Rust: error numbers, objects and arrays. No panic does.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{ptr, slice};

use halyard::raw::{MemoryKind, Span};
use halyard::{Error, ErrorKind};
use libc::iovec;

use crate::abi::*;

/// The most pieces that a buffer may have.
pub const MAX_PIECES: usize = 16;

/// One of libfabric's error numbers, positive.
#[derive(Clone, Copy)]
pub struct Errno(pub i16);

pub type Result<T = ()> = std::result::Result<T, Errno>;
/// Where a call leaves a result.
pub type Out<'a, T> = &'a mut MaybeUninit<T>;

impl From<&Error> for Errno {
    /// A number cannot name the peer, and MPIs print no more than that, so the cause is logged.
    #[cold]
    fn from(error: &Error) -> Self {
        halyard_config::debug!("{error}");
        halyard_config::warn_once!("{error}");
        Self(match error.kind() {
            ErrorKind::Setting | ErrorKind::Invalid => FI_EINVAL,
            ErrorKind::Limit => FI_ENOSPC,
            ErrorKind::Unreachable => FI_EHOSTUNREACH,
            ErrorKind::PeerLost => FI_ECONNRESET,
            ErrorKind::Access => FI_EACCES,
            ErrorKind::TimedOut => FI_ETIMEDOUT,
            ErrorKind::Unsupported => FI_EOPNOTSUPP,
            _ => FI_EIO,
        })
    }
}

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}

/// Fails with `error` unless `condition` holds.
#[inline(always)]
pub fn require(condition: bool, error: i16) -> Result {
    if condition { Ok(()) } else { Err(Errno(error)) }
}

/// Fails if `flags` has a bit that is not `allowed`.
#[inline(always)]
pub fn allow(flags: u64, allowed: u64) -> Result {
    require(flags & !allowed == 0, FI_EBADFLAGS)
}

/// Runs the body of a call, which gives `fallback` if it panics.
#[inline(always)]
pub fn shield<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(fallback)
}

/// Runs the body of a call that returns a count or a negative error number.
#[inline(always)]
pub fn count(body: impl FnOnce() -> Result<usize>) -> isize {
    shield((-FI_EOTHER).into(), || {
        body().map_or_else(|Errno(error)| (-error).into(), usize::cast_signed)
    })
}

/// Runs the body of a call that returns zero or a negative error number.
#[inline(always)]
pub fn status<T: From<i16>>(body: impl FnOnce() -> Result) -> T {
    shield(-FI_EOTHER, || body().map_or_else(|Errno(error)| -error, |()| 0)).into()
}

/// Gives `object`, which starts with its `fid`, to the caller until `fi_close`.
pub fn hand_over<T>(object: T, out: Out<Box<T>>) -> Result {
    out.write(Box::new(object));
    Ok(())
}

/// The calls of an object that can only be closed.
pub const fn closable<T>() -> fi_ops {
    extern "C" fn close<T>(object: Box<T>) -> c_int {
        status(|| {
            drop(object);
            Ok(())
        })
    }
    fi_ops { close: close::<T> as _, ..fi_ops::refusing::<FI_ENOSYS>() }
}

impl fid {
    /// The head of a `T` that can only be closed.
    pub fn closable<T>(fclass: usize, context: Context) -> Self {
        Self { fclass, context, ops: &const { closable::<T>() } }
    }
}

/// A panic has been answered with an error already, and should not fail every later call.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An array from C, where an empty one may be null.
///
/// # Safety
/// `first` leads to `count` values that outlive the slice.
#[inline(always)]
pub unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

/// Like [`array`], for the pieces of a buffer.
///
/// # Safety
/// As for [`array`].
#[inline(always)]
pub unsafe fn pieces<'a, T>(first: *const T, count: usize) -> Result<&'a [T]> {
    require(count <= MAX_PIECES, FI_EINVAL)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { array(first, count) })
}

/// The descriptors of registrations under `FI_HMEM`. They are trusted, so CUDA is not asked about
/// host memory that comes with one.
pub const UNDESCRIBED: Descriptor = 0;
pub const ON_HOST: Descriptor = 1;
pub const ON_GPU: Descriptor = 2;

#[inline(always)]
pub fn span(address: *const u8, length: usize, descriptor: Descriptor) -> Span {
    Span::new(address, length).with_kind(match descriptor {
        ON_HOST => MemoryKind::Host,
        ON_GPU => MemoryKind::Cuda,
        _ => MemoryKind::Unstated,
    })
}

/// The pieces of a buffer, each of the kind that its descriptor gives.
///
/// # Safety
/// As for [`array`], and `descriptors` is null or as long.
#[inline(always)]
pub unsafe fn spans<'a>(
    first: *const iovec,
    descriptors: *const Descriptor,
    count: usize,
) -> Result<impl Iterator<Item = Span> + Clone + 'a> {
    // SAFETY: the caller's promise.
    let (pieces, descriptors): (&'a [iovec], &'a [Descriptor]) = unsafe {
        (pieces(first, count)?, array(descriptors, if descriptors.is_null() { 0 } else { count }))
    };
    let descriptors = descriptors.iter().chain(std::iter::repeat(&UNDESCRIBED));
    Ok(pieces.iter().zip(descriptors).map(|(it, &kind)| span(it.iov_base.cast(), it.iov_len, kind)))
}

/// Copies as much of `bytes` as fits in `room`, then sets `room` to their full length.
///
/// # Safety
/// `into` is writable for `room` bytes.
pub unsafe fn copy_out(bytes: &[u8], into: *mut u8, room: &mut usize) -> Result {
    let fitting = bytes.len().min(*room);
    // SAFETY: the caller's promise.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), into, fitting) };
    *room = bytes.len();
    require(fitting == bytes.len(), FI_ETOOSMALL)
}

/// Copies `text` as a C string, which ends in a null even if it is cut short, and returns the room
/// that all of it would take.
///
/// # Safety
/// As for [`copy_out`].
pub unsafe fn copy_text(text: &[u8], into: *mut u8, mut room: usize) -> usize {
    let kept = &text[..text.len().min(room.saturating_sub(1))];
    // SAFETY: the caller's promise.
    _ = unsafe { copy_out(&[kept, &[0]].concat(), into, &mut room) };
    text.len() + 1
}
