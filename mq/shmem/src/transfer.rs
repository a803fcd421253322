//! Contiguous puts and gets, and puts with a signal.
//!
//! Each call first tries [`ContextHandle::mapped`]. What that turns down, wrong arguments included,
//! goes to a function that checks everything and can reach any PE.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use halyard::one_sided::{Atomic, Notify};
use halyard_hal::{MemoryKind, Span, cpu};

use crate::call::Call;
use crate::constants::{SHMEM_SIGNAL_ADD, SHMEM_SIGNAL_SET};
use crate::context::ContextHandle;
use crate::segment::{Place, Reach, Source, count_mapped};
use crate::{atomic, sweep};

/// The call is done with its local buffer when it returns.
pub const BLOCKING: bool = true;
/// The call may use its local buffer until the next quiet.
pub const NONBLOCKING: bool = false;

/// The two arrays of a call, with their type reduced to a size.
#[derive(Clone, Copy)]
pub struct Data {
    pub dest: *mut u8,
    pub source: *const u8,
    pub count: usize,
    pub element: usize,
}

impl Data {
    /// `count` elements that go from `source` to `dest`.
    #[inline(always)]
    pub fn of<T>(dest: *mut T, source: *const T, count: usize) -> Self {
        Self { dest: dest.cast(), source: source.cast(), count, element: size_of::<T>() }
    }

    /// Their length. One that overflows fits no segment.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.count.saturating_mul(self.element)
    }
}

/// Copies between ranges that may overlap, since a PE may be its own target. A word is stored
/// once: `memmove` stores it twice, which could raise a flag again after its reader has cleared it.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's ranges hold `length` bytes.
    unsafe {
        match length {
            8 => to.cast::<u64>().write_unaligned(from.cast::<u64>().read_unaligned()),
            4 => to.cast::<u32>().write_unaligned(from.cast::<u32>().read_unaligned()),
            2 => to.cast::<u16>().write_unaligned(from.cast::<u16>().read_unaligned()),
            1 => to.write(from.read()),
            _ => copy_bytes(from, to, length),
        }
    }
}

#[inline(never)]
unsafe fn copy_bytes(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's ranges hold `length` bytes.
    unsafe {
        match from.addr().abs_diff(to.addr()) < length {
            true => ptr::copy(from, to, length),
            false => cpu::copy(from, to, length),
        }
    }
}

/// As [`copy`], for bytes that another PE is to read.
#[inline(always)]
unsafe fn deliver(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's ranges hold `length` bytes.
    unsafe {
        if length < sweep::SHORTEST || !sweep::stream(from, to, length) {
            copy(from, to, length);
        }
    }
}

fn host(address: *const u8, length: usize) -> Span {
    Span::new(address, length).with_kind(MemoryKind::Host)
}

/// A context, and the job's number for a PE that it is to reach.
#[derive(Clone, Copy)]
pub struct Route {
    pub call: Call,
    pub context: ContextHandle,
    pub pe: usize,
}

impl Route {
    /// The route that a program's arguments name.
    pub fn checked(call: Call, context: ContextHandle, pe: c_int) -> Self {
        Self { call, context, pe: context.pe(call, pe) }
    }

    /// The route for the library's own operations.
    #[inline]
    pub fn to(call: Call, pe: usize) -> Self {
        Self { call, context: ContextHandle::DEFAULT, pe }
    }

    /// Copies `length` bytes from `source` to `to`, which has room for them.
    pub unsafe fn put(self, to: Place, source: *const u8, length: usize, blocking: bool) {
        // SAFETY: the caller lends the source for as long as `blocking` says.
        unsafe {
            match to.reach(self.call, self.pe, length) {
                Reach::Mapped(target) => deliver(source, target, length),
                Reach::Remote(to) => {
                    self.context.run(self.call, self.pe, |stream| match blocking {
                        BLOCKING => stream.put(to, slice::from_raw_parts(source, length)),
                        NONBLOCKING => stream.start_put(to, host(source, length), Notify::NONE),
                    })
                }
            }
        }
    }

    /// Copies `length` bytes from `from`, which has that many, to `dest`.
    pub unsafe fn get(self, from: Source, dest: *mut u8, length: usize, blocking: bool) {
        if length == 0 {
            return;
        }
        // SAFETY: the caller lends the destination for as long as `blocking` says.
        unsafe {
            match from.reach(self.call, self.pe, length) {
                Reach::Mapped(origin) => copy(origin, dest, length),
                Reach::Remote(from) => {
                    self.context.run(self.call, self.pe, |stream| match blocking {
                        BLOCKING => stream.get(from, slice::from_raw_parts_mut(dest, length)),
                        NONBLOCKING => stream.start_get(from, host(dest, length), Notify::NONE),
                    })
                }
            }
        }
    }
}

/// `shmem_putmem`, and its typed forms.
#[inline(never)]
pub unsafe fn put<const BLOCKS: bool>(
    call: Call,
    context: ContextHandle,
    dest: *mut u8,
    source: *const u8,
    length: usize,
    pe: c_int,
) {
    // SAFETY: the program's promise; the target was checked.
    unsafe {
        match context.mapped(dest, length, pe) {
            Some(target) if !source.is_null() => deliver(source, target, length),
            _ => return put_anywhere::<BLOCKS>(call, context, dest, source, length, pe),
        }
    }
    count_mapped(length);
}

/// `shmem_getmem`, and its typed forms.
#[inline(never)]
pub unsafe fn get<const BLOCKS: bool>(
    call: Call,
    context: ContextHandle,
    dest: *mut u8,
    source: *const u8,
    length: usize,
    pe: c_int,
) {
    // SAFETY: the program's promise; the origin was checked.
    unsafe {
        match context.mapped(source, length, pe) {
            Some(origin) if !dest.is_null() => copy(origin, dest, length),
            _ => return get_anywhere::<BLOCKS>(call, context, Data::of(dest, source, length), pe),
        }
    }
    count_mapped(length);
}

#[cold]
#[inline(never)]
unsafe fn put_anywhere<const BLOCKS: bool>(
    call: Call,
    context: ContextHandle,
    dest: *mut u8,
    source: *const u8,
    length: usize,
    pe: c_int,
) {
    let route = Route::checked(call, context, pe);
    if length > 0 {
        call.require("source", source);
        // SAFETY: the program's promise.
        unsafe { route.put(Place::of(call, "dest", dest, length), source, length, BLOCKS) }
    }
}

#[cold]
#[inline(never)]
unsafe fn get_anywhere<const BLOCKS: bool>(
    call: Call,
    context: ContextHandle,
    data: Data,
    pe: c_int,
) {
    let (route, length) = (Route::checked(call, context, pe), data.bytes());
    if length > 0 {
        call.require("dest", data.dest);
        // SAFETY: the program's promise.
        unsafe { route.get(Source::of(call, data.source, length), data.dest, length, BLOCKS) }
    }
}

/// `shmem_long_p` and the like.
#[inline(always)]
pub fn put_one<T>(call: Call, context: ContextHandle, dest: *mut T, value: T, pe: c_int) {
    /// Only here does the value need an address.
    #[cold]
    #[inline(never)]
    fn anywhere<T>(dest: *mut T, value: T, pe: c_int, call: Call, context: ContextHandle) {
        let source = (&raw const value).cast();
        // SAFETY: the call blocks, so the value outlives its use.
        unsafe { put_anywhere::<BLOCKING>(call, context, dest.cast(), source, size_of::<T>(), pe) }
    }
    let Some(target) = context.mapped(dest.cast(), size_of::<T>(), pe) else {
        return anywhere(dest, value, pe, call, context);
    };
    // SAFETY: the target was checked.
    unsafe { target.cast::<T>().write_unaligned(value) };
    count_mapped(size_of::<T>());
}

/// `shmem_long_g` and the like. Any bytes make a `T`.
#[inline(always)]
pub unsafe fn get_one<T>(call: Call, context: ContextHandle, source: *const T, pe: c_int) -> T {
    #[cold]
    #[inline(never)]
    unsafe fn anywhere<T>(source: *const T, pe: c_int, call: Call, context: ContextHandle) -> T {
        let mut value = MaybeUninit::zeroed();
        // SAFETY: the call blocks, and fills the value or ends the job.
        unsafe {
            get_anywhere::<BLOCKING>(call, context, Data::of(value.as_mut_ptr(), source, 1), pe);
            value.assume_init()
        }
    }
    // SAFETY: the origin was checked, and the caller vouches for `T`.
    unsafe {
        let Some(origin) = context.mapped(source.cast(), size_of::<T>(), pe) else {
            return anywhere(source, pe, call, context);
        };
        count_mapped(size_of::<T>());
        origin.cast::<T>().read_unaligned()
    }
}

/// `shmem_putmem_signal`, and its typed forms.
#[inline(never)]
pub unsafe fn put_signal<const BLOCKS: bool>(
    call: Call,
    context: ContextHandle,
    data: Data,
    (address, value, operation): (*mut u64, u64, c_int),
    pe: c_int,
) {
    let update = match operation {
        SHMEM_SIGNAL_SET => Atomic::Swap(value),
        SHMEM_SIGNAL_ADD => Atomic::Add(value),
        _ => call.fail(format_args!("sig_op is {operation}, not SHMEM_SIGNAL_SET or _ADD")),
    };
    let (Data { dest, source, .. }, length) = (data, data.bytes());
    if let Some(target) = context.mapped(dest, length, pe)
        && let Some(word) = atomic::mapped(context, address, pe)
        && !source.is_null()
    {
        // SAFETY: the program's promise; both targets were checked.
        unsafe {
            deliver(source, target, length);
            atomic::apply_unseen(word, update);
        }
        return count_mapped(length);
    }

    let route = Route::checked(call, context, pe);
    let signal = Place::of_words(call, "sig_addr", address, 1);
    if length == 0 {
        return route.update(signal, update);
    }
    call.require("source", source);
    let to = Place::of(call, "dest", dest, length).location(call, route.pe);
    let signal = signal.location(call, route.pe);
    // SAFETY: the program lends the source for as long as `BLOCKS` says.
    context.run(call, route.pe, |stream| unsafe {
        match BLOCKS {
            BLOCKING => {
                stream.put_signal(to, slice::from_raw_parts(source, length), signal, update)
            }
            NONBLOCKING => {
                stream.start_put_signal(to, host(source, length), signal, update, Notify::NONE)
            }
        }
    })
}
