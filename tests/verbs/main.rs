//! The `verbs` suite. `in-guest.sh` runs it all in one qemu guest, on soft-RoCE.

mod backend;
mod crowd;
mod faults;
mod gpu;
mod memory;
mod messages;
mod one_sided;
mod programs;
mod rails;
#[allow(dead_code)]
#[path = "../net/talk.rs"]
mod talk;
