//! The `verbs` suite. `in-guest.sh` runs it all in one qemu guest, on soft-RoCE.

mod backend;
mod crowd;
mod faults;
#[path = "../mlx5/fork.rs"]
mod fork;
mod gpu;
#[allow(dead_code)]
#[path = "../faults/ledger.rs"]
mod ledger;
mod memory;
mod messages;
mod one_sided;
mod programs;
mod rails;
#[path = "../faults/soak.rs"]
mod soak;
#[allow(dead_code)]
#[path = "../net/talk.rs"]
mod talk;
