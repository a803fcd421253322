//! `halyard env`: prints what `halyard exec` would set, for a shell or a module file.

use std::process::ExitCode;

use anyhow::Result;

use crate::route::Choice;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    choice: Choice,
    /// The language to print
    #[arg(long, default_value = "sh", ignore_case = true)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A POSIX shell: eval "$(halyard env)"
    Sh,
    /// An Lmod module file
    Lua,
    /// An Environment Modules file
    Tcl,
}

/// `value` in double quotes, with a backslash before each of the `special` characters.
fn quote(value: &str, special: &str) -> String {
    let escape = |c| special.contains(c).then_some('\\').into_iter().chain([c]);
    format!("\"{}\"", value.chars().flat_map(escape).collect::<String>())
}

pub fn main(Arguments { choice, format }: Arguments) -> Result<ExitCode> {
    for (name, value) in choice.route(None)?.variables {
        match format {
            Format::Sh => println!("export {name}={}", quote(&value, "\\\"$`")),
            Format::Lua => println!("setenv(\"{name}\", {})", quote(&value, "\\\"")),
            Format::Tcl => println!("setenv {name} {}", quote(&value, "\\\"$[]")),
        }
    }
    Ok(ExitCode::SUCCESS)
}
