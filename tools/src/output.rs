//! Printing that does not panic, as `println!` does when the disk is full.

use std::io::{self, Write};
use std::{fmt, process};

/// Writes `text` to standard output, or else ends the command with the cause.
pub fn print(text: impl fmt::Display) {
    if let Err(cause) = write!(io::stdout(), "{text}") {
        remark(format_args!("halyard: cannot write to standard output: {cause}"));
        process::exit(1);
    }
}

/// Writes a line to standard error. If that fails there is nobody to tell.
pub fn remark(line: impl fmt::Display) {
    _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// As `println!`, through [`print()`].
macro_rules! say {
    ($($line:tt)+) => { $crate::output::print(format_args!("{}\n", format_args!($($line)+))) };
}
pub(crate) use say;
