//! `halyard run`: starts the local ranks of a Halyard or OpenSHMEM program.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use halyard_bootstrap::launch;
use halyard_config::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long, default_value = "1", value_name = "N")]
    ranks: usize,
    /// Pin each rank to a processor
    #[arg(long)]
    pin: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(Arguments { ranks, pin, command }: Arguments) -> Result<ExitCode> {
    // A bad setting fails here once, instead of on every rank.
    Settings::load()?;
    let mut options = launch::Options::default();
    options.pin = pin;
    Ok(launch::run(ranks, &command, &options)?.into())
}
