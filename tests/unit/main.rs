//! The part of the `unit` suite that crosses crates.

mod backends;
mod engine;
mod harness;
mod locks;
