//! `SUITE=net`: the `tcp` backend, plugins, and jobs across hosts that the tests make.

mod backends;
mod faults;
mod hosts;
mod links;
mod listener;
mod plugins;
mod talk;
