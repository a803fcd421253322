//! The part of the `unit` suite that crosses crates.

mod backends;
mod cells;
mod engine;
mod harness;
mod locks;
