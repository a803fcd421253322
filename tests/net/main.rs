//! `SUITE=net`: the `tcp` backend, plugins, and jobs across hosts that the tests make.

mod backends;
mod fallback;
mod faults;
mod hosts;
mod jobs;
mod links;
mod listener;
mod plugins;
mod scale;
mod talk;
