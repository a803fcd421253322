//! Which ports a rank uses, and in which order.

use std::cmp::Reverse;
use std::env;

use halyard_config::{Settings, debug, log};
use halyard_hal::{Error, ErrorKind, Result, cpu};

use crate::Port;
use crate::library::unsupported;
use crate::port::with_devices;

/// The usable ports that the settings allow and `suits` accepts, this rank's best first. There is
/// at least one.
///
/// First come those that `HALYARD_RDMA_RANK_MAP` gives the rank, then the fastest, then the
/// nearest. Ranks of one machine take turns among equals.
pub fn choose_ports(settings: &Settings, suits: impl Fn(&Port) -> bool) -> Result<Vec<Port>> {
    let mut found = Vec::new();
    with_devices(|devices| {
        for device in devices {
            let ports = device.ports(settings).unwrap_or_else(|error| vec![Err(error)]);
            for (port, number) in ports.into_iter().zip(1..) {
                let suited = |port| suits(&port).then_some(port);
                let other = || unsupported("it is another kind of device");
                let port = port.and_then(|port| suited(port).ok_or_else(other));
                found.push((format!("{}:{number}", device.name), port));
            }
        }
        Ok(())
    })?;
    found.sort_by(|a, b| a.0.cmp(&b.0));
    order(allowed(found, &settings.rdma_devices)?, settings, local_rank(), cpu::numa_node())
}

/// This process's place among its job's ranks on this machine, as far as the launcher tells.
fn local_rank() -> usize {
    let names = [
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
        "PALS_LOCAL_RANKID",
        "LOCAL_RANK",
        "SLURM_LOCALID",
    ];
    let told = names.iter().find_map(|name| env::var(name).ok()?.parse().ok());
    told.or_else(log::rank).unwrap_or(0) as usize
}

/// Whether `word` names the port `name`: in full, by its device, or by a start and a `*`.
fn matches(name: &str, word: &str) -> bool {
    match word.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == word || name.rsplit_once(':').is_some_and(|(device, _)| device == word),
    }
}

fn allowed(mut found: Vec<(String, Result<Port>)>, words: &[String]) -> Result<Vec<Port>> {
    if found.is_empty() {
        return Err(unsupported("this machine has no RDMA device"));
    }
    let excluding = words.first().is_some_and(|word| word.starts_with('^'));
    let real = found.iter().map(|it| it.0.as_str()).collect::<Vec<_>>().join(", ");
    let bad = |problem: &str| {
        let why = format_args!("HALYARD_RDMA_DEVICES: {problem}. Available: {real}");
        Err(Error::new(ErrorKind::Setting, why))
    };
    let absent = words.iter().find(|word| !found.iter().any(|it| matches(&it.0, word)));
    if let Some(word) = absent.filter(|_| !excluding) {
        return bad(&format!("no port matches {word:?}"));
    }
    let named = |name: &str| words.iter().any(|word| matches(name, word.trim_start_matches('^')));
    found.retain(|it| words.is_empty() || named(&it.0) != excluding);
    if found.is_empty() {
        return bad("it leaves no port");
    }
    let (mut ports, mut reasons, mut kind) = (Vec::new(), Vec::new(), ErrorKind::Unsupported);
    for (name, port) in found {
        match port {
            Ok(port) => ports.push(port),
            Err(error) => {
                debug!("not using {name}: {error}");
                reasons.push(format!("{name}: {error}"));
                kind = if kind == ErrorKind::Unsupported { error.kind() } else { kind };
            }
        }
    }
    if ports.is_empty() { Err(Error::new(kind, reasons.join("; "))) } else { Ok(ports) }
}

fn order(mut ports: Vec<Port>, settings: &Settings, rank: usize, node: u32) -> Result<Vec<Port>> {
    let map = &settings.rdma_rank_map;
    let word = rank.checked_rem(map.len()).map(|index| &map[index]);
    let mapped = |port: &Port| word.is_none_or(|word| matches(&port.to_string(), word));
    if let Some(word) = word.filter(|_| !ports.iter().any(mapped)) {
        let real = ports.iter().map(Port::to_string).collect::<Vec<_>>().join(", ");
        let why = format_args!(
            "HALYARD_RDMA_RANK_MAP: no usable port matches {word:?}. Available: {real}"
        );
        return Err(Error::new(ErrorKind::Setting, why));
    }
    let merit = |port: &Port| {
        let far = port.numa_node.is_some_and(|other| other != node);
        (!mapped(port), Reverse(port.speed), port.address.is_ethernet(), far)
    };
    ports.sort_by_key(merit);
    for equals in ports.chunk_by_mut(|a, b| merit(a) == merit(b)) {
        equals.rotate_left(rank % equals.len());
    }
    Ok(ports)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two fast ports on each of two NUMA nodes, a slow one, and one that is down.
    fn chosen(setting: &str, value: &str, rank: usize, node: u32) -> Result<String> {
        let mut settings = Settings::default();
        settings.set(setting, value).unwrap();
        let rows = [("a0", 400, 0), ("a1", 400, 0), ("b0", 400, 1), ("b1", 400, 1), ("c", 25, 0)];
        let mut found = Vec::from(rows.map(|(device, speed, node)| {
            let (device, numa_node) = (device.into(), Some(node));
            let port = Port { device, number: 1, speed, numa_node, ..Port::default() };
            (port.to_string(), Ok(port))
        }));
        found.push(("c:2".into(), Err(unsupported("it is down"))));
        let ports = order(allowed(found, &settings.rdma_devices)?, &settings, rank, node)?;
        Ok(ports.into_iter().map(|port| port.device).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn ranks_take_turns_among_the_fastest_and_nearest() {
        assert_eq!(chosen("RDMA_DEVICES", "", 0, 0).unwrap(), "a0 a1 b0 b1 c");
        assert_eq!(chosen("RDMA_DEVICES", "", 3, 1).unwrap(), "b1 b0 a1 a0 c");
    }

    #[test]
    fn lists_and_the_rank_map_overrule_nearness() {
        assert_eq!(chosen("RDMA_DEVICES", "b*,c:1", 0, 0).unwrap(), "b0 b1 c");
        assert_eq!(chosen("RDMA_DEVICES", "^a0,b*", 0, 0).unwrap(), "a1 c");
        assert_eq!(chosen("RDMA_RANK_MAP", "c,b1", 2, 0).unwrap(), "c a0 a1 b0 b1");
    }

    #[test]
    fn wrong_name_lists_the_real_ones() {
        for setting in ["RDMA_DEVICES", "RDMA_RANK_MAP"] {
            let error = chosen(setting, "a", 0, 0).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Setting);
            assert!(error.to_string().contains("\"a\". Available: a0:1, a1:1"), "{error}");
        }
        assert_eq!(chosen("RDMA_DEVICES", "c:2", 0, 0).unwrap_err().to_string(), "c:2: it is down");
    }
}
