//! `halyard inspect`: what live processes or stall reports say, and who waits for whom.

mod gather;
mod graph;
mod show;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::Value;

use crate::output::{print, say};

#[derive(clap::Args)]
pub struct Arguments {
    /// Processes of yours on this machine, or directories that HALYARD_STALL_REPORT has filled
    #[arg(required = true, value_name = "PID|DIR")]
    targets: Vec<PathBuf>,
    /// Print the reports as a JSON array
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { targets, json }: Arguments) -> Result<ExitCode> {
    let mut reports = gather::all(&targets)?;
    reports.sort_by_key(|report| rank(&report["self"]));
    if json {
        say!("{:#}", Value::Array(reports));
        return Ok(ExitCode::SUCCESS);
    }
    let names = show::Names::new(&reports);
    let mut sections: Vec<_> = reports.iter().map(|it| show::report(it, &names)).collect();
    if reports.len() > 1 || targets.iter().any(|target| gather::process(target).is_none()) {
        sections.push(graph::summary(&reports, &names));
    }
    print(sections.join("\n"));
    Ok(ExitCode::SUCCESS)
}

/// The rank of the process that a report names, if its launcher gave it one.
fn rank(peer: &Value) -> Option<u32> {
    text(&peer["process"]).strip_prefix("rank ")?.split(',').next()?.parse().ok()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
