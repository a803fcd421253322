//! How one port is told of another, and the path between the two.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use halyard_config::Settings;
use rdma_sys::{ibv_ah_attr, ibv_gid, ibv_global_route};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Port;

/// What a peer must know of a port to reach it. It may be sent as it lies in memory.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub struct PortAddress {
    /// The global identifier.
    pub gid: [u8; 16],
    /// The local identifier on InfiniBand, and 0 on Ethernet.
    pub lid: U16,
    /// The port's MTU, as an `ibv_mtu`.
    pub mtu: u8,
    /// How many reads and atomics it serves at once on one connection.
    pub reads: u8,
}

impl PortAddress {
    /// Whether it speaks RoCE.
    pub fn is_ethernet(&self) -> bool {
        self.lid == 0
    }

    fn host(&self) -> IpAddr {
        Ipv6Addr::from(self.gid).to_canonical()
    }

    /// How likely it is that the two share a network, or `None` if they cannot talk. It is the same
    /// from both ends.
    pub fn affinity(&self, other: &Self) -> Option<u32> {
        let alike = self.is_ethernet() == other.is_ethernet()
            && self.host().is_ipv4() == other.host().is_ipv4();
        let differing = u128::from_be_bytes(self.gid) ^ u128::from_be_bytes(other.gid);
        let network_bits = if self.host().is_ipv4() { 120 } else { 64 };
        alike.then_some(u32::from(differing.leading_zeros() >= network_bits))
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_ethernet() { self.host().fmt(f) } else { write!(f, "LID {}", self.lid) }
    }
}

/// The attributes of a reliable connection that follow from its two ports and the site's settings.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Route {
    /// The address vector.
    pub path: ibv_ah_attr,
    /// The smaller of the two MTUs, as an `ibv_mtu`.
    pub mtu: u8,
    /// How many reads and atomics we may have under way.
    pub reads: u8,
    /// A packet is sent again after 4.096 us times two to this power.
    pub timeout: u8,
    /// How often it is.
    pub retries: u8,
}

impl Route {
    /// The route from `port` to `peer`.
    pub fn new(port: &Port, peer: &PortAddress, settings: &Settings) -> Self {
        let ours = &port.address;
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: peer.gid },
            flow_label: 0,
            sgid_index: port.gid_index,
            hop_limit: u8::MAX,
            traffic_class: settings.rdma_traffic_class as u8,
        };
        let global =
            ours.is_ethernet() || port.needs_global_route || ours.gid[..8] != peer.gid[..8];
        let path = ibv_ah_attr {
            grh,
            dlid: peer.lid.get(),
            sl: settings.rdma_service_level as u8,
            src_path_bits: 0,
            static_rate: 0,
            is_global: global.into(),
            port_num: port.number,
        };
        // The power 0 would mean waiting for ever.
        let units = settings.rdma_retry_timeout.as_nanos().div_ceil(4096).clamp(2, 1 << 31);
        Self {
            path,
            mtu: ours.mtu.min(peer.mtu),
            reads: ours.reads.min(peer.reads),
            timeout: units.next_power_of_two().ilog2() as u8,
            retries: settings.rdma_retries as u8,
        }
    }
}
