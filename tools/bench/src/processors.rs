//! Picks the two processors that a two-rank benchmark runs on.

use std::fs;

/// The processors in one of the kernel's lists, such as `0-3,8`.
fn listed(list: &str) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// The first allowed processor and the next one on another core, or failing that on the same core.
pub fn processors() -> [usize; 2] {
    find().expect("the benchmarks need two processors")
}

fn find() -> Option<[usize; 2]> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let allowed = listed(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?);
    let (&first, others) = allowed.split_first()?;
    let siblings = format!("/sys/devices/system/cpu/cpu{first}/topology/thread_siblings_list");
    let siblings = listed(&fs::read_to_string(siblings).unwrap_or_default());
    Some([first, *others.iter().find(|other| !siblings.contains(other)).or(others.first())?])
}
