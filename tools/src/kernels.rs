//! The part of `halyard info` that says how the first GPU's kernels would drive a ConnectX.

use halyard::Settings;
use halyard_select::examine_queues;
use serde_json::{Value, json};

use crate::output::say;

pub struct Kernels {
    usable: bool,
    /// The mode, or why there is none.
    detail: String,
    /// Each faster mode, and why it does not work.
    ruled_out: Vec<(String, String)>,
}

impl Kernels {
    pub fn examine(settings: &Settings) -> Self {
        let (usable, detail, rest) = match examine_queues("mlx5", settings, Some(0), false) {
            Ok(found) if found.is_empty() => (false, "the plugin has failed".into(), found),
            Ok(mut found) => (found[0].works, found.remove(0).detail, found),
            Err(error) => (false, error.to_string(), Vec::new()),
        };
        Self {
            usable,
            detail,
            ruled_out: rest.into_iter().map(|it| (it.subject, it.detail)).collect(),
        }
    }

    pub fn to_json(&self) -> Value {
        let ruled_out =
            self.ruled_out.iter().map(|(mode, why)| json!({ "mode": mode, "reason": why }));
        let key = if self.usable { "mode" } else { "reason" };
        json!({ "usable": self.usable, key: self.detail, "ruled_out": Value::from_iter(ruled_out) })
    }

    pub fn print(&self) {
        let verdict = if self.usable { "usable" } else { "not usable" };
        say!("\nmlx5 from kernels: {verdict}\n  {}", self.detail);
        self.ruled_out.iter().for_each(|(mode, why)| say!("  not {mode}: {why}"));
    }
}
