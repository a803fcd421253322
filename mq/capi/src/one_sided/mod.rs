//! One-sided communication. Regions, contexts, remotes and counters each have handles of their own,
//! and stay safe to use after their endpoint has closed.

mod atomics;
mod context;
mod notify;
mod region;
mod remote;
mod transfers;
