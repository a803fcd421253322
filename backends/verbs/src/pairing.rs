//! Which of our ports talks to which of a peer's.
//!
//! Some sites give each rail a network of its own, with no route between them. So two ports are
//! paired only if no other two are likelier to share a network.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use halyard_hal::gpu::GpuMemory;
use halyard_hal::{Error, ErrorKind, Result};
use halyard_rdma::{Port, PortAddress};

use crate::wire::MOST_PORTS;

/// The places of two ports on their cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    pub ours: usize,
    pub theirs: usize,
}

impl Pair {
    fn bit(self) -> u64 {
        1 << (self.ours * MOST_PORTS + self.theirs)
    }
}

pub struct Pairing {
    pub theirs: Box<[PortAddress]>,
    /// A bit for each pair that may be used.
    usable: u64,
}

impl Pairing {
    pub fn new(ours: &[Port], theirs: Box<[PortAddress]>) -> Result<Self> {
        let affinity = |pair: &Pair| ours[pair.ours].address.affinity(&theirs[pair.theirs]);
        let pairs = || all(ours.len(), theirs.len());
        let Some(best) = pairs().filter_map(|pair| affinity(&pair)).max() else {
            let (port, address, other) = (&ours[0], ours[0].address, theirs[0]);
            let why = format_args!(
                "its RDMA port ({other}) and {port} ({address}) are on different kinds of network; \
                 set HALYARD_RDMA_DEVICES or HALYARD_RDMA_GID_INDEX"
            );
            return Err(Error::new(ErrorKind::Unreachable, why));
        };
        let usable = pairs().filter(|pair| affinity(pair) == Some(best)).map(Pair::bit).sum();
        Ok(Self { theirs, usable })
    }

    #[inline]
    fn allows(&self, pair: &Pair) -> bool {
        pair.theirs < self.theirs.len() && self.usable & pair.bit() != 0
    }

    /// Stops using a pair that has failed.
    pub fn bar(&mut self, pair: Pair) {
        self.usable &= !pair.bit();
    }

    /// The pair for frames. Both ends choose the same.
    pub fn for_frames(&self, ours: &[Port]) -> Pair {
        let merit = |pair: &Pair| {
            let addresses = [&ours[pair.ours].address, &self.theirs[pair.theirs]];
            let mut ends = addresses.map(|address| (address.gid, address.lid.get()));
            ends.sort();
            (pair.ours + pair.theirs, ends)
        };
        // Only between two ranks with the same ports can the addresses tie. They go opposite ways.
        let leads =
            ours.iter().map(|port| port.address.gid).le(self.theirs.iter().map(|it| it.gid));
        let usable = all(ours.len(), self.theirs.len()).filter(|pair| self.allows(pair));
        let best =
            usable.min_by_key(|pair| (merit(pair), if leads { pair.ours } else { pair.theirs }));
        best.expect("a pairing starts with a usable pair")
    }

    /// The pair for a transfer with their port `theirs`. Ours is the nearest to `gpu`, and if it
    /// can be, not the one that is `taken`.
    #[inline]
    pub fn for_transfer(
        &self,
        ours: &[Port],
        theirs: usize,
        gpu: Option<&Path>,
        taken: Option<usize>,
    ) -> Option<Pair> {
        let usable = (0..ours.len()).map(|ours| Pair { ours, theirs }).filter(|it| self.allows(it));
        usable.min_by_key(|pair| {
            let port = &ours[pair.ours];
            (
                Reverse(gpu.map(|gpu| port.nearness(gpu))),
                Reverse(port.speed),
                taken == Some(pair.ours),
            )
        })
    }
}

fn all(ours: usize, theirs: usize) -> impl Iterator<Item = Pair> {
    (0..ours).flat_map(move |ours| (0..theirs).map(move |theirs| Pair { ours, theirs }))
}

/// The first of the ports that are nearest to `gpu`.
pub fn nearest(ports: &[Port], gpu: &Path) -> usize {
    (0..ports.len()).min_by_key(|&port| Reverse(ports[port].nearness(gpu))).unwrap_or(0)
}

/// Where GPUs hang in the PCI tree, remembered since asking takes system calls.
#[derive(Default)]
pub struct Places(Vec<(String, PathBuf)>);

impl Places {
    pub fn of(&mut self, gpu: &GpuMemory) -> &Path {
        let address = gpu.pci_address();
        let index = self.0.iter().position(|known| known.0 == address).unwrap_or_else(|| {
            let place = Path::new("/sys/bus/pci/devices").join(address).canonicalize();
            self.0.push((address.into(), place.unwrap_or_default()));
            self.0.len() - 1
        });
        &self.0[index].1
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    /// Ports with these addresses, each under a PCI switch named for its place in the list.
    fn ports(addresses: &[&str]) -> Vec<Port> {
        let port = |(switch, address): (usize, &&str)| {
            let mut port = Port::default();
            port.address.gid = address.parse::<Ipv4Addr>().unwrap().to_ipv6_mapped().octets();
            port.place = format!("/sys/devices/root/switch{switch}/nic").into();
            port
        };
        addresses.iter().enumerate().map(port).collect()
    }

    fn pairing(ours: &[Port], theirs: &[Port]) -> Pairing {
        Pairing::new(ours, theirs.iter().map(|port| port.address).collect()).unwrap()
    }

    #[test]
    fn both_ends_choose_the_same_rail_for_frames() {
        let left = ports(&["10.0.0.1", "10.0.1.1"]);
        for right in [["10.0.1.2", "10.0.0.2"], ["10.0.1.1", "10.0.0.1"], ["10.0.0.1", "10.0.1.1"]]
        {
            let right = ports(&right);
            let there = pairing(&left, &right).for_frames(&left);
            let back = pairing(&right, &left).for_frames(&right);
            assert_eq!(there, Pair { ours: back.theirs, theirs: back.ours });
            assert_eq!(left[there.ours].address.gid[..15], right[there.theirs].address.gid[..15]);
        }
    }

    #[test]
    fn gpu_gets_the_port_under_its_own_switch() {
        let ours = ports(&["10.0.0.1", "10.0.0.2", "10.0.0.3"]);
        let (gpu, pairing) = (Path::new("/sys/devices/root/switch2/gpu"), pairing(&ours, &ours));
        assert_eq!(nearest(&ours, gpu), 2);
        assert_eq!(pairing.for_transfer(&ours, 0, Some(gpu), Some(2)).unwrap().ours, 2);
        assert_eq!(pairing.for_transfer(&ours, 0, None, None).unwrap().ours, 0);
        assert_eq!(pairing.for_transfer(&ours, 1, None, Some(0)).unwrap().ours, 1);
    }

    #[test]
    fn barred_pair_and_unknown_port_are_not_used() {
        let ours = ports(&["10.0.0.1", "10.0.1.1"]);
        let mut pairing = pairing(&ours, &ours);
        pairing.bar(Pair { ours: 1, theirs: 1 });
        assert!([1, 200].iter().all(|&it| pairing.for_transfer(&ours, it, None, None).is_none()));
    }
}
