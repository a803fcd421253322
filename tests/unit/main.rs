//! The part of the `unit` suite that crosses crates.

mod harness;
