//! OpenSHMEM 1.5, over Halyard's one-sided operations.
//!
//! `api.table` lists the interface; the build script makes the headers and the exported functions
//! from it, and each of those is one call into a module here. Memory that is mapped from a local PE
//! is reached with plain loads, stores and atomics, and all else through a one-sided context.
//!
//! An `unsafe` function here with no note of its own asks only what the standard asks of its C
//! caller: that local pointers are valid for the lengths given. Symmetric addresses, PE numbers
//! and handles are checked, and a wrong one ends the job.

mod allocator;
mod atomic;
mod call;
mod collective;
mod condition;
mod context;
mod environment;
mod fold;
mod group;
mod heap;
mod lock;
mod long_double;
mod members;
mod program;
mod query;
mod reduce;
mod segment;
mod startup;
mod strided;
mod sweep;
mod team;
mod transfer;
mod watch;
mod world;

/// The constants of `shmem.h`. Some matter only to programs.
#[allow(dead_code)]
mod constants {
    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}

/// The exported functions. They all have one shape, which not each of them needs in full.
#[allow(non_snake_case, unused_unsafe, unused_variables, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod entries {
    use std::ffi::{c_char, c_int};

    use halyard::one_sided::Atomic::{Add, And, CompareSwap, Load, Or, Swap, Xor};

    use crate::atomic::Operand;
    use crate::call::Call;
    use crate::condition::Against::{Each, Same};
    use crate::condition::Conditions;
    use crate::constants::*;
    use crate::context::ContextHandle;
    use crate::fold::Complex;
    use crate::group::{ActiveSet, Group, Scope};
    use crate::lock::Lock;
    use crate::long_double::{LongDouble, written_in_c};
    use crate::team::{TeamConfig, TeamHandle};
    use crate::transfer::{BLOCKING, Data, NONBLOCKING};
    use crate::*;

    include!(concat!(env!("OUT_DIR"), "/entries.rs"));
}
