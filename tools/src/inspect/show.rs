//! One endpoint's report, for people.

use std::collections::HashMap;
use std::fmt::Write;
use std::time::SystemTime;

use serde_json::Value;

use super::{list, rank, text};

/// A report older than this many seconds says when it was written.
const FRESH: u64 = 10;

/// What the reports, taken together, call each endpoint.
pub struct Names<'a>(HashMap<&'a str, &'a Value>);

impl<'a> Names<'a> {
    pub fn new(reports: &'a [Value]) -> Self {
        Self(reports.iter().map(|it| (text(&it["self"]["endpoint"]), &it["self"])).collect())
    }

    /// A peer's process, which an endpoint that never connected to it does not know.
    pub fn long(&self, peer: &Value) -> String {
        match self.best(peer)["process"].as_str() {
            Some(process) => process.into(),
            None if peer.is_null() => "anyone".into(),
            None => format!("peer {}", peer["number"]),
        }
    }

    pub fn short(&self, peer: &Value) -> String {
        rank(self.best(peer)).map_or_else(|| self.long(peer), |rank| format!("rank {rank}"))
    }

    fn best(&self, peer: &'a Value) -> &Value {
        self.0.get(text(&peer["endpoint"])).copied().unwrap_or(peer)
    }
}

pub fn report(report: &Value, names: &Names) -> String {
    let mut page = names.long(&report["self"]);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    if let ago @ FRESH.. = now.saturating_sub(report["time"].as_u64().unwrap_or(now)) {
        _ = write!(page, " (written {} ago)", seconds(ago));
    }
    page.push('\n');
    let entries = |key| list(&report[key]).iter().map(|it| entry(it, names)).collect();
    let held = list(&report["held"]).iter().map(|held| {
        let setting = if held["keeps"] == "payloads" { "BYTES" } else { "HEADERS" };
        let (peer, keeps) = (names.short(&held["peer"]), text(&held["keeps"]));
        format!("{peer} must keep its {keeps}: HALYARD_UNEXPECTED_{setting} is spent")
    });
    let sections: [(_, Vec<_>); 4] = [
        ("pending", entries("pending")),
        ("unexpected", entries("unexpected")),
        ("held back", held.collect()),
        ("lost", list(&report["lost"]).iter().map(|it| text(&it["cause"]).into()).collect()),
    ];
    if sections[0].1.is_empty() {
        page += match report["answered"] == true {
            true => "  it has no operation pending\n",
            false => "  it makes no Halyard calls: it computes, or is blocked in something else\n",
        };
    }
    for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
        _ = writeln!(page, "  {title}:");
        lines.iter().for_each(|line| _ = writeln!(page, "    {line}"));
    }
    page
}

fn entry(entry: &Value, names: &Names) -> String {
    let (kind, what) = (text(&entry["kind"]), text(&entry["what"]));
    let towards = match kind {
        "send" => "to",
        "wait" => "for",
        _ => "from",
    };
    let mut line = format!("{kind} {towards} {}, {what}", names.short(&entry["peer"]));
    if let Some(length) = entry["length"].as_u64() {
        _ = write!(line, ", {length} bytes");
    }
    _ = write!(line, ", for {}", seconds(entry["age"].as_f64().unwrap_or(0.0) as u64));
    if let Some(state) = entry["state"].as_str() {
        _ = write!(line, ": {state}");
    }
    if let Some(more) = entry["more"].as_u64() {
        _ = write!(line, " (and {more} more like it)");
    }
    line
}

fn seconds(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        _ => format!("{} h", seconds / 3600),
    }
}
