//! Strided puts and gets. A stride counts elements, and may be zero or negative.

use std::ffi::c_int;

use crate::call::Call;
use crate::context::ContextHandle;
use crate::segment::{Place, Reach, Source};
use crate::transfer::{BLOCKING, Data, NONBLOCKING, Route, copy};

/// The strides of the destination and of the source.
pub type Strides = (isize, isize);

/// The bytes that strided elements span.
pub struct Extent {
    /// How far before the first element they begin.
    pub before: usize,
    pub length: usize,
}

impl Extent {
    /// The extent of `count` elements of `element` bytes. One that overflows fits no segment.
    pub fn of(count: usize, element: usize, stride: isize) -> Self {
        let gaps = count.saturating_sub(1).saturating_mul(stride.unsigned_abs());
        let reach = gaps.saturating_mul(element);
        let length = if count == 0 { 0 } else { reach.saturating_add(element) };
        Self { before: if stride < 0 { reach } else { 0 }, length }
    }

    /// The argument `dest`, which must be symmetric over this extent.
    pub fn dest(&self, call: Call, first: *const u8) -> Place {
        Place::of(call, "dest", first.wrapping_sub(self.before), self.length).plus(self.before)
    }

    /// The argument `source`, which must be symmetric over this extent.
    pub fn source(&self, call: Call, first: *const u8) -> Source {
        Source::of(call, first.wrapping_sub(self.before), self.length).plus(self.before)
    }
}

/// How many bytes element `index` is from the first, as a number that wraps.
pub fn distance(index: usize, element: usize, stride: isize) -> usize {
    index.wrapping_mul(element).wrapping_mul(stride as usize)
}

/// Where each element is in the destination and in the source.
fn distances(data: Data, (dest, source): Strides) -> impl Iterator<Item = (usize, usize)> {
    let at = move |index, stride| distance(index, data.element, stride);
    (0..data.count).map(move |index| (at(index, dest), at(index, source)))
}

unsafe fn copy_each(data: Data, strides: Strides) {
    // A loop for each size, so that an element is one move.
    #[inline(always)]
    unsafe fn sized(data: Data, strides: Strides, element: usize) {
        for (to, from) in distances(data, strides) {
            // SAFETY: the caller's arrays hold every element.
            unsafe { copy(data.source.wrapping_add(from), data.dest.wrapping_add(to), element) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match data.element {
            1 => sized(data, strides, 1),
            2 => sized(data, strides, 2),
            4 => sized(data, strides, 4),
            8 => sized(data, strides, 8),
            other => sized(data, strides, other),
        }
    }
}

/// `shmem_iput`.
pub unsafe fn put(call: Call, context: ContextHandle, data: Data, strides: Strides, pe: c_int) {
    let route = Route::checked(call, context, pe);
    if data.count == 0 {
        return;
    }
    call.require("source", data.source);
    let first = Extent::of(data.count, data.element, strides.0).dest(call, data.dest);
    // SAFETY: the program's promise; the target was checked, and one element is copied at once.
    unsafe {
        if strides == (1, 1) {
            route.put(first, data.source, data.bytes(), BLOCKING);
        } else if let Reach::Mapped(dest) = first.reach(call, route.pe, data.bytes()) {
            copy_each(Data { dest, ..data }, strides);
        } else {
            for (index, (to, from)) in distances(data, strides).enumerate() {
                // The last one's wait to leave this process covers them all.
                let (source, is_last) = (data.source.wrapping_add(from), index + 1 == data.count);
                route.put(first.plus(to), source, data.element, is_last);
            }
        }
    }
}

/// `shmem_iget`.
pub unsafe fn get(call: Call, context: ContextHandle, data: Data, strides: Strides, pe: c_int) {
    let route = Route::checked(call, context, pe);
    if data.count > 0 {
        call.require("dest", data.dest);
        let first = Extent::of(data.count, data.element, strides.1).source(call, data.source);
        // SAFETY: the program's promise; the origin was checked, and settling ends the loan.
        unsafe { start_get(route, first, data, strides) };
        context.settle(call);
    }
}

/// Starts to fetch the elements from `first` on, in place of `data.source`.
pub unsafe fn start_get(route: Route, first: Source, data: Data, strides: Strides) {
    // SAFETY: the caller has checked both extents, and lends the destination.
    unsafe {
        if strides == (1, 1) {
            route.get(first, data.dest, data.bytes(), NONBLOCKING);
        } else if let Reach::Mapped(source) = first.reach(route.call, route.pe, data.bytes()) {
            copy_each(Data { source, ..data }, strides);
        } else {
            for (to, from) in distances(data, strides) {
                route.get(first.plus(from), data.dest.wrapping_add(to), data.element, NONBLOCKING);
            }
        }
    }
}
