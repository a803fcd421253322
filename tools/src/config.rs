//! `halyard config`: the table of settings, for the terminal, for programs and for the manual.

use std::process::ExitCode;

use anyhow::Result;
use halyard_config::{Entry, Settings, psm2};
use serde_json::{Map, json};

use crate::output::{print, say};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object, keyed by name
    #[arg(long)]
    json: bool,
    /// Print the manual's reference page
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    if arguments.markdown {
        print(include_str!("settings-introduction.txt"));
        say!("\n| name | default | accepts | meaning |\n|---|---|---|---|");
        for Entry { name, default, accepts, help, .. } in Settings::default().entries() {
            let default = if default.is_empty() { "unset".into() } else { format!("`{default}`") };
            say!("| `{name}` | {default} | {accepts} | {help} |");
        }
        return Ok(ExitCode::SUCCESS);
    }
    let entries = Settings::load_for_psm2()?.entries();
    if arguments.json {
        let describe = |Entry { name, value, origin, default, accepts, help, .. }| {
            let origin = origin.to_string();
            let about = json!({
                "value": value, "origin": origin, "default": default, "accepts": accepts, "help": help
            });
            (name, about)
        };
        let ignored =
            psm2::ignored().into_iter().map(|(name, why)| (name, json!({"ignored": why})));
        let all: Map<_, _> = entries.into_iter().map(describe).chain(ignored).collect();
        say!("{:#}", json!(all));
    } else {
        // The listing is itself a valid site file.
        for Entry { name, value, origin, accepts, help, .. } in entries {
            print_comment(&format!("{help} Accepts {accepts}."));
            say!("{:<48} # {origin}\n", format!("{name}={}", quoted(&value)));
        }
        for (name, why) in psm2::ignored() {
            say!("# {name} has no meaning here: {why}.");
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// `value` in a form of which a site file takes no part for a comment.
fn quoted(value: &str) -> String {
    match (value.contains('#'), value.contains('"')) {
        (false, _) => value.into(),
        (true, false) => format!("\"{value}\""),
        (true, true) => format!("'{value}'"),
    }
}

fn print_comment(text: &str) {
    let mut line = String::from("#");
    for word in text.split_whitespace() {
        if line.len() + word.len() >= 80 {
            say!("{line}");
            line.truncate(1);
        }
        line = format!("{line} {word}");
    }
    say!("{line}");
}
