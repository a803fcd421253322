//! `halyard selftest`: tries each way of using a ConnectX on this machine, and prints a report.

use std::fs;
use std::process::ExitCode;

use anyhow::Result;
use halyard::Settings;
use halyard_select::examine_queues;

use crate::info;
use crate::output::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// The ordinal of the GPU to try
    #[arg(long, default_value_t = 0)]
    gpu: usize,
}

/// What bears on a GPU's use of a NIC, and the file that tells.
const SYSTEM: [(&str, &str); 4] = [
    ("Linux", "/proc/sys/kernel/osrelease"),
    ("mlx5_core", "/sys/module/mlx5_core/version"),
    ("nvidia", "/sys/module/nvidia/version"),
    ("nvidia_peermem", "/sys/module/nvidia_peermem/version"),
];

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let mut settings = Settings::load()?;
    settings.set("BACKENDS", "mlx5")?;
    say!("Halyard {} on {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    for (name, file) in SYSTEM {
        say!("{name}: {}", fs::read_to_string(file).as_deref().map_or("no version", str::trim));
    }
    let findings =
        examine_queues("mlx5", &settings, Some(arguments.gpu), true).or_else(|error| {
            let findings = examine_queues("mlx5", &settings, None, true)?;
            say!(
                "The CPU stands in for kernels, since GPU {} is of no use: {error}",
                arguments.gpu
            );
            anyhow::Ok(findings)
        })?;
    say!("");
    let mut results =
        Vec::from_iter(findings.into_iter().map(|it| (it.works, it.subject, it.detail)));
    let messages = info::try_backend("mlx5", &settings);
    let detail = messages.as_ref().map_or_else(ToString::to_string, |()| "each protocol".into());
    results.push((messages.is_ok(), "messages between hosts".into(), detail));
    for (works, subject, detail) in &results {
        say!("{:8}{subject}: {detail}", if *works { "ok" } else { "FAILED" });
    }
    let failed = results.iter().filter(|result| !result.0).count();
    say!("\n{failed} of {} failed. Halyard's maintainers welcome this report.", results.len());
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
