//! Which of a port's global identifiers (GIDs) to use.

use std::net::Ipv6Addr;

/// libibverbs' `ibv_gid_entry`, which `rdma-sys` may lack.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(8))]
pub(crate) struct GidEntry {
    pub gid: [u8; 16],
    pub index: u32,
    pub port: u32,
    pub kind: u32,
    pub interface: u32,
}

impl GidEntry {
    const INFINIBAND: u32 = 0;
    const ROCE_V1: u32 = 1;
    const ROCE_V2: u32 = 2;

    pub fn address(&self) -> Ipv6Addr {
        self.gid.into()
    }

    pub fn kind_name(&self) -> &'static str {
        match self.kind {
            Self::INFINIBAND => "InfiniBand",
            Self::ROCE_V1 => "RoCE v1",
            _ => "RoCE v2",
        }
    }

    /// Lower is better: what routers forward comes first, and then IPv4, which sites set up on
    /// purpose while IPv6 addresses appear by themselves.
    fn rank(&self) -> impl Ord + use<> {
        let version_4 = self.address().to_ipv4_mapped();
        let link_local =
            version_4.map_or(self.address().is_unicast_link_local(), |it| it.is_link_local());
        let roce = self.kind != Self::INFINIBAND;
        (roce.then_some((self.kind != Self::ROCE_V2, link_local, version_4.is_none())), self.index)
    }
}

/// The entry at `wanted`, or else the best.
pub(crate) fn choose(entries: &[GidEntry], wanted: Option<usize>) -> Option<&GidEntry> {
    // A path holds its GID's index in one byte.
    let usable = entries.iter().filter(|entry| entry.gid != [0; 16] && entry.index < 256);
    let allowed = usable.filter(|entry| wanted.is_none_or(|index| index == entry.index as usize));
    allowed.min_by_key(|entry| entry.rank())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The table of a ConnectX port: each address once for each version of RoCE.
    fn chosen(addresses: &[&str], wanted: Option<usize>) -> Option<u32> {
        let kinds = [GidEntry::ROCE_V1, GidEntry::ROCE_V2];
        let pairs = addresses.iter().flat_map(|address| kinds.map(|kind| (address, kind)));
        let entries = pairs.zip(0..).map(|((address, kind), index)| {
            let gid = address.parse::<Ipv6Addr>().unwrap().octets();
            GidEntry { gid, index, kind, ..GidEntry::default() }
        });
        choose(&entries.collect::<Vec<_>>(), wanted).map(|entry| entry.index)
    }

    #[test]
    fn routable_version_2_entry_wins_in_every_layout() {
        assert_eq!(chosen(&["fe80::1", "::ffff:10.0.0.1"], None), Some(3));
        assert_eq!(chosen(&["fe80::1", "2001:db8::1"], None), Some(3));
        assert_eq!(chosen(&["2001:db8::1", "::", "::ffff:10.0.0.1"], None), Some(5));
        assert_eq!(chosen(&["::ffff:169.254.0.1", "fd00::1"], None), Some(3));
        assert_eq!(chosen(&["fe80::1"], None), Some(1));
    }

    #[test]
    fn named_index_is_taken_only_if_it_is_filled() {
        assert_eq!(chosen(&["fe80::1", "::ffff:10.0.0.1"], Some(0)), Some(0));
        assert_eq!(chosen(&["fe80::1", "::"], Some(2)), None);
    }
}
