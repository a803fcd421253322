//! The Rust half of the Open MPI component: the engine's calls, in the shape that the C half needs.
//!
//! `component/engine.h` declares these functions and types, and states what each asks of its
//! caller. Nothing here knows Open MPI's headers, so one library serves every build of it.

mod data;
mod label;
mod messages;
mod operation;
mod process;
