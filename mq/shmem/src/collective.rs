//! Barriers, and the collectives that move data.
//!
//! Data moves between two meetings: the first says that every PE's arrays are ready, and the second
//! that they are free again. So no PE's `dest` is written before it makes the call.

use std::ffi::c_int;

use crate::call::Call;
use crate::group::{Group, Scope};
use crate::segment::{Place, Source};
use crate::strided::{self, Extent, Strides, distance};
use crate::transfer::{Data, NONBLOCKING};

/// How many times more PEs have a broadcast's data after each step.
const BROADCAST_FAN: usize = 8;

/// `shmem_team_sync`, and `shmem_sync` on an active set.
pub fn sync(call: Call, scope: Scope) -> c_int {
    scope.run(call, |group| group.sync())
}

/// `shmem_barrier`.
pub fn barrier(call: Call, scope: Scope) -> c_int {
    scope.run(call, |group| group.barrier())
}

/// `shmem_broadcast`. Only the form for teams writes the root's `dest`.
pub fn broadcast(call: Call, scope: Scope, data: Data, root: c_int) -> c_int {
    scope.run(call, |group| {
        let (size, length) = (group.members.size, data.bytes());
        let Some(root) = usize::try_from(root).ok().filter(|&root| root < size) else {
            call.fail(format_args!("PE_root is {root}, but the members are 0 to {}", size - 1))
        };
        if length == 0 {
            return;
        }
        let dest = Place::of(call, "dest", data.dest, length);
        let source = Source::of(call, data.source, length);
        let fetch = |steps_from_root: usize| {
            let from = if steps_from_root == 0 { source } else { Source::Variable(dest) };
            let route = group.route((root + steps_from_root) % size);
            // SAFETY: both arrays were checked, and a barrier follows.
            unsafe { route.get(from, data.dest, length, NONBLOCKING) };
        };
        let me = (group.me + size - root) % size;
        group.sync();
        if me == 0 && matches!(scope, Scope::Team(_)) && data.dest.cast_const() != data.source {
            fetch(0);
        }
        let mut served = 1;
        loop {
            if (served..served * BROADCAST_FAN).contains(&me) {
                fetch(me % served);
            }
            group.barrier();
            served *= BROADCAST_FAN;
            if served >= size {
                break;
            }
        }
    })
}

/// `shmem_fcollect`.
pub fn collect_fixed(call: Call, scope: Scope, data: Data) -> c_int {
    scope.run(call, |group| {
        group.sync();
        concatenate(group, data, &vec![data.bytes() as u64; group.members.size]);
    })
}

/// `shmem_collect`.
pub fn collect(call: Call, scope: Scope, data: Data) -> c_int {
    scope.run(call, |group| concatenate(group, data, &group.exchange(data.bytes() as u64)))
}

/// Joins the members' sources, of these `lengths`, in each `dest`. Each member puts its own, since
/// one with nothing to give may have a null source, and so cannot tell where the others are.
fn concatenate(group: &Group, data: Data, lengths: &[u64]) {
    let sum = |lengths: &[u64]| lengths.iter().fold(0u64, |sum, &it| sum.saturating_add(it));
    let length = data.bytes();
    if length > 0 {
        let dest = Place::of(group.call, "dest", data.dest, sum(lengths) as usize);
        let mine = dest.plus(sum(&lengths[..group.me]) as usize);
        Source::of(group.call, data.source, length);
        for member in group.in_turn() {
            // SAFETY: both arrays were checked, and the barrier ends the loan.
            unsafe { group.route(member).put(mine, data.source, length, NONBLOCKING) };
        }
    }
    group.barrier();
}

/// `shmem_alltoalls`, and `shmem_alltoall`.
pub fn all_to_all(call: Call, scope: Scope, data: Data, strides: Strides) -> c_int {
    scope.run(call, |group| {
        let total = data.count.saturating_mul(group.members.size);
        if total == 0 {
            return;
        }
        Extent::of(total, data.element, strides.0).dest(call, data.dest);
        let source = Extent::of(total, data.element, strides.1).source(call, data.source);
        let block = |member: usize, stride| distance(member * data.count, data.element, stride);
        let for_me = source.plus(block(group.me, strides.1));
        group.sync();
        for member in group.in_turn() {
            let data = Data { dest: data.dest.wrapping_add(block(member, strides.0)), ..data };
            // SAFETY: both extents were checked, and the barrier ends the loan.
            unsafe { strided::start_get(group.route(member), for_me, data, strides) };
        }
        group.barrier();
    })
}
