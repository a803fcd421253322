//! Who waits for whom, and where that leads: in a circle, or to a process that waits for nobody.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use serde_json::Value;

use super::show::Names;
use super::{list, text};

pub fn summary(reports: &[Value], names: &Names) -> String {
    let endpoint = |peer: &Value| text(&peer["endpoint"]).to_owned();
    let places: HashMap<_, _> = reports.iter().map(|it| endpoint(&it["self"])).zip(0..).collect();
    let (mut page, mut causes) = (String::from("Who waits for whom:\n"), BTreeSet::new());
    let mut edges = vec![Vec::new(); reports.len()];
    for (report, edges) in reports.iter().zip(&mut edges) {
        let mut awaited: Vec<_> = list(&report["pending"]).iter().map(|it| &it["peer"]).collect();
        awaited.sort_by_key(|peer| peer["number"].as_u64());
        awaited.dedup();
        // An MPI keeps receives from anyone posted at all times, which say nothing.
        if awaited.len() > 1 {
            awaited.retain(|peer| !peer.is_null());
        }
        let called: Vec<_> = awaited.iter().map(|peer| names.short(peer)).collect();
        let called = if called.is_empty() { "nobody".into() } else { called.join(", ") };
        _ = writeln!(page, "  {} waits for {called}", names.short(&report["self"]));
        for peer in awaited.into_iter().filter(|peer| !peer.is_null()) {
            let place: Option<usize> = places.get(&endpoint(peer)).copied();
            edges.extend(place);
            let why = match place.map(|place| &reports[place]) {
                None => "has no report here: it is not stalled in Halyard, or was not asked",
                Some(it) if list(&it["pending"]).iter().any(|it| !it["peer"].is_null()) => continue,
                Some(it) if !list(&it["pending"]).is_empty() => "waits for no rank in particular",
                Some(it) if it["answered"] == true => "has no operation pending",
                Some(_) => "makes no Halyard calls",
            };
            causes
                .insert(format!("Look at {}. Others wait for it, and it {why}.", names.long(peer)));
        }
    }
    for circle in circles(&edges) {
        let around = circle.iter().chain(circle.first());
        let around: Vec<_> = around.map(|&place| names.short(&reports[place]["self"])).collect();
        _ = writeln!(page, "These wait in a circle: {}", around.join(" -> "));
    }
    causes.iter().for_each(|cause| _ = writeln!(page, "{cause}"));
    page
}

/// Circles in a graph, of which no two share a node. There is at least one if the graph has any.
fn circles(edges: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let (mut circles, mut is_done) = (Vec::new(), vec![false; edges.len()]);
    let mut depths = vec![None; edges.len()];
    let mut untried: Vec<_> = edges.iter().map(|edges| edges.iter()).collect();
    for start in 0..edges.len() {
        let mut path = Vec::from_iter(Some(start).filter(|&start| !is_done[start]));
        while let Some(&node) = path.last() {
            depths[node] = Some(path.len() - 1);
            match untried[node].find(|&&next| !is_done[next]).map(|&next| (next, depths[next])) {
                Some((next, None)) => path.push(next),
                Some((_, Some(depth))) => {
                    let circle = path.split_off(depth);
                    circle.iter().for_each(|&node| is_done[node] = true);
                    circles.push(circle);
                }
                None => {
                    is_done[node] = true;
                    path.pop();
                }
            }
        }
    }
    circles
}

#[cfg(test)]
mod tests {
    use super::circles;

    #[test]
    fn circles_are_found_behind_chains_and_beside_dead_ends() {
        let edges = [vec![4, 1], vec![2], vec![3], vec![1], vec![], vec![5], vec![0, 4]];
        assert_eq!(circles(&edges), [vec![1, 2, 3], vec![5]]);
        assert!(circles(&[vec![1, 2], vec![2], vec![]]).is_empty());
    }
}
