//! Reductions.
//!
//! Each PE reduces one slice of the array, in the order of the members, and gives the result to all.
//! So every PE gets the same bits, and `dest` may be `source`: only its reducer touches a slice.

use std::ffi::c_int;

use crate::call::Call;
use crate::context::ContextHandle;
use crate::fold::Fold;
use crate::group::{Group, Scope};
use crate::segment::{Place, Reach, Source};
use crate::transfer::{BLOCKING, Data, NONBLOCKING, copy};

/// The least that is worth giving to another PE. Every element's size divides it.
const SLICE_GRAIN: usize = 1024;
/// How much is reduced at a time, so that the running result stays in the cache.
const PIECE: usize = 64 << 10;
/// How many members' pieces may be on their way at once.
const BATCH: usize = 16;

/// `shmem_sum_reduce`, `shmem_sum_to_all` and the like.
pub fn reduce(call: Call, scope: Scope, data: Data, fold: Fold) -> c_int {
    scope.run(call, |group| {
        let length = data.bytes();
        if length == 0 {
            return;
        }
        let dest = Place::of(call, "dest", data.dest, length);
        let source = Source::of(call, data.source, length);
        let slice = length.div_ceil(group.members.size).next_multiple_of(SLICE_GRAIN);
        let mine = length.min(group.me * slice)..length.min((group.me + 1) * slice);
        let (mut result, mut fetched) = (vec![0; mine.len().min(PIECE)], Vec::new());
        group.sync();
        for start in mine.clone().step_by(PIECE) {
            let result = &mut result[..PIECE.min(mine.end - start)];
            reduce_piece(group, source.plus(start), result, &mut fetched, fold);
            for member in group.in_turn() {
                // SAFETY: the piece is within `dest`, and the call blocks.
                unsafe {
                    group.route(member).put(
                        dest.plus(start),
                        result.as_ptr(),
                        result.len(),
                        BLOCKING,
                    );
                }
            }
        }
        group.barrier();
    })
}

/// Folds every member's piece at `source` into `result`. Those not mapped pass through `fetched`.
fn reduce_piece(
    group: &Group,
    source: Source,
    result: &mut [u8],
    fetched: &mut Vec<u8>,
    fold: Fold,
) {
    let (length, size) = (result.len(), group.members.size);
    for first in (0..size).step_by(BATCH) {
        let batch = first..size.min(first + BATCH);
        let mut pieces = [std::ptr::null_mut(); BATCH];
        for (index, member) in batch.clone().enumerate() {
            let route = group.route(member);
            pieces[index] = match source.reach(group.call, route.pe, length) {
                Reach::Mapped(piece) => piece,
                // SAFETY: the buffer grows only before its first use, and settling ends the loan.
                Reach::Remote(_) => unsafe {
                    fetched.reserve(size.min(BATCH) * length);
                    let piece = fetched.as_mut_ptr().add(index * length);
                    route.get(source, piece, length, NONBLOCKING);
                    piece
                },
            };
        }
        ContextHandle::DEFAULT.settle(group.call);
        for (member, piece) in batch.zip(pieces) {
            // SAFETY: each piece has `length` bytes, which are whole elements.
            unsafe {
                match member {
                    0 => copy(piece, result.as_mut_ptr(), length),
                    _ => fold(result, piece),
                }
            }
        }
    }
}
