//! Halyard's engine and its safe Rust API.

#![allow(dead_code, unused_imports)]

mod address;
mod service;

pub use address::Address;
