//! The calls that manage the symmetric heap. Each is collective over all PEs.

use std::ptr;

use crate::allocator::Allocator;
use crate::call::Call;
use crate::group::Group;
use crate::world::locked;

/// Every PE's heap starts at a multiple of this, which is thus the largest alignment on offer.
pub const ALIGNMENT: usize = 1 << 30;

/// Runs `choose`, which gives an offset for `size` bytes, and then waits for every PE to be ready.
fn place(
    call: Call,
    size: usize,
    choose: impl FnOnce(&mut Allocator, *mut u8) -> Option<usize>,
) -> *mut u8 {
    let world = call.world();
    let start = world.heap().start();
    let mut allocator = locked(&world.allocator);
    let offset = choose(&mut allocator, start);
    if offset.is_none() && world.me == 0 {
        halyard_config::warn_once!(
            "{}: no room for {size} bytes in a symmetric heap of {} with {} free, so it returns \
             NULL; raise SHMEM_SYMMETRIC_SIZE",
            call.0,
            world.heap().length(),
            allocator.free_bytes()
        );
    }
    drop(allocator);
    Group::everyone(call).barrier();
    offset.map_or(ptr::null_mut(), |offset| start.wrapping_add(offset))
}

/// `shmem_align`, and `shmem_malloc`.
pub fn allocate(call: Call, alignment: usize, size: usize) -> *mut u8 {
    if size == 0 {
        return ptr::null_mut();
    }
    if !alignment.is_power_of_two() || alignment > ALIGNMENT {
        call.fail(format_args!("alignment is {alignment}, not a power of two up to {ALIGNMENT}"));
    }
    place(call, size, |allocator, _| allocator.allocate(size, alignment))
}

/// `shmem_calloc`.
pub fn allocate_zeroed(call: Call, count: usize, size: usize) -> *mut u8 {
    let size = count.saturating_mul(size);
    if size == 0 {
        return ptr::null_mut();
    }
    place(call, size, |allocator, start| {
        let untouched = allocator.untouched();
        let offset = allocator.allocate(size, 1)?;
        // SAFETY: the block is in the heap, and no PE knows of it before the barrier.
        unsafe { start.add(offset).write_bytes(0, size.min(untouched.saturating_sub(offset))) };
        Some(offset)
    })
}

/// Waits until no PE is using `block`, and returns its offset and length.
fn retire(call: Call, block: *mut u8) -> (usize, usize) {
    let world = call.world();
    let offset = block.addr().wrapping_sub(world.heap().start().addr());
    let Some(length) = locked(&world.allocator).length(offset) else {
        call.fail(format_args!(
            "ptr is {block:p}, not a block of the symmetric heap that is in use"
        ))
    };
    Group::everyone(call).barrier();
    (offset, length)
}

/// `shmem_free`.
pub fn free(call: Call, block: *mut u8) {
    if !block.is_null() {
        let (offset, _) = retire(call, block);
        locked(&call.world().allocator).release(offset);
    }
}

/// `shmem_realloc`.
pub fn resize(call: Call, block: *mut u8, size: usize) -> *mut u8 {
    if block.is_null() || size == 0 {
        free(call, block);
        return allocate(call, 1, size);
    }
    let (offset, length) = retire(call, block);
    place(call, size, |allocator, start| {
        let moved = allocator.resize(offset, size)?;
        if moved != offset {
            // SAFETY: both blocks are in the heap, and no PE uses either between the barriers.
            unsafe { ptr::copy(block, start.add(moved), length.min(size)) };
        }
        Some(moved)
    })
}
