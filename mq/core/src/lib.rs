//! Halyard's engine and its safe Rust API.

#![allow(dead_code, unused_imports)]

mod address;
pub mod one_sided;
mod service;

pub use address::Address;
