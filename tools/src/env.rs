//! `halyard env`: prints what `halyard exec` would set, for a shell or a module file.

use std::process::ExitCode;

use anyhow::Result;

use crate::output::say;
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

/// Search paths, with Halyard's entry first. The rest belongs to whoever prints a module file, and
/// not to those who load it.
const SEARCH_PATHS: [&str; 2] = ["FI_PROVIDER_PATH", "LD_LIBRARY_PATH"];

/// `value` in double quotes, with a backslash before each of the `special` characters.
fn quote(value: &str, special: &str) -> String {
    let escape = |c| special.contains(c).then_some('\\').into_iter().chain([c]);
    format!("\"{}\"", value.chars().flat_map(escape).collect::<String>())
}

pub fn main(Arguments { choice, format }: Arguments) -> Result<ExitCode> {
    for (name, value) in choice.route(None)?.variables {
        let (lua, tcl, own) = match SEARCH_PATHS.contains(&name) {
            true => ("prepend_path", "prepend-path", value.split(':').next().unwrap_or_default()),
            false => ("setenv", "setenv", value.as_str()),
        };
        match format {
            Format::Sh => say!("export {name}={}", quote(&value, "\\\"$`")),
            Format::Lua => say!("{lua}(\"{name}\", {})", quote(own, "\\\"")),
            Format::Tcl => say!("{tcl} {name} {}", quote(own, "\\\"$[]")),
        }
    }
    Ok(ExitCode::SUCCESS)
}
