//! Starts a job's ranks on this machine and sees them to their end: `halyard run`.
//!
//! Ranks stay in the caller's process group, so a terminal treats the job as one program. Rank 0
//! gets the standard input. Whatever happens, no rank or descendant of one outlives [`run`].

mod processes;
mod supervisor;

use std::ffi::OsStr;

use halyard_hal::{Error, ErrorKind, Result};

/// The most ranks that [`run`] starts.
pub const RANK_LIMIT: usize = 1 << 16;

/// How to start the ranks.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Pins each rank to one of the allowed processors, using whole cores before their siblings.
    pub pin: bool,
}

/// Runs `size` copies of `command` (a program and its arguments), and returns the job's status.
///
/// The status is 0 if all went well. When a rank fails, aborts, or exits while others need it, a
/// line on standard error names it and the rest are ended; the status is then that rank's, or 128
/// plus its fatal signal. Each rank finds `HALYARD_RANK` and `HALYARD_SIZE` in its environment.
///
/// This takes over the process's signals and children: call it from a program with one thread.
pub fn run(size: usize, command: &[impl AsRef<OsStr>], options: &Options) -> Result<u8> {
    let command: Vec<&OsStr> = command.iter().map(AsRef::as_ref).collect();
    if command.is_empty() {
        return Err(Error::new(ErrorKind::Invalid, "no program to run"));
    }
    if !(1..=RANK_LIMIT).contains(&size) {
        let message = format!("cannot run {size} ranks; the range is 1 to {RANK_LIMIT}");
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    supervisor::Supervisor::start(size, &command, options)?.finish()
}
