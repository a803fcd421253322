//! OpenSHMEM programs, built and run from the installed tree, and the launchers that start them.

mod faults;
mod job;
mod launcher;
mod programs;
mod shmem4py;
