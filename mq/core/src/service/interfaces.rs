//! Which of the machine's network interfaces to use, and in which order.
//!
//! The order is only a preference. Whether an address leads to a peer is settled by dialling it.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::Path;

use halyard_config::{Settings, debug, info, log};
use halyard_hal::{Error, ErrorKind, Result, cpu};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use super::route::{Listener, Route};
use crate::Address;

/// How often to ask the kernel for another port when its choice is taken at one of our addresses.
const PORT_DRAWS: usize = 16;

/// An address, and how many of its leading bits name its network.
#[derive(Clone, Copy, Debug)]
struct Subnet(IpAddr, u32);

impl Subnet {
    fn parse(text: &str) -> Option<Self> {
        let (host, bits) = text.split_once('/').unwrap_or((text, "128"));
        Some(Self(host.parse().ok()?, bits.parse().ok()?))
    }

    fn contains(self, host: IpAddr) -> bool {
        let differing = aligned(self.0) ^ aligned(host);
        self.0.is_ipv4() == host.is_ipv4() && differing.leading_zeros() >= self.1
    }
}

/// The bits of `host`, from the top of the word.
fn aligned(host: IpAddr) -> u128 {
    match host {
        IpAddr::V4(host) => u128::from(host.to_bits()) << 96,
        IpAddr::V6(host) => host.to_bits(),
    }
}

/// One address of one interface.
#[derive(Clone, Debug)]
struct Interface {
    name: String,
    subnet: Subnet,
    /// A bridge or a tunnel, which often has the same address on every host.
    bridge: bool,
    /// In Mbit/s; 0 if unknown.
    speed: u32,
    /// Whether it hangs on another NUMA node than the one this thread runs on.
    far: bool,
}

impl Interface {
    /// Every address that is up, and that another machine could dial without naming a link.
    fn all() -> Vec<Self> {
        let host = |address: SockaddrStorage| {
            let version_4 = address.as_sockaddr_in().map(|address| address.ip().into());
            let version_6 = address.as_sockaddr_in6().map(|address| address.ip());
            version_4.or(version_6.filter(|host| !host.is_unicast_link_local()).map(IpAddr::V6))
        };
        let working = InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING;
        let found = nix::ifaddrs::getifaddrs().into_iter().flatten();
        let describe = |found: nix::ifaddrs::InterfaceAddress| {
            let subnet = Subnet(host(found.address?)?, aligned(host(found.netmask?)?).count_ones());
            let folder = Path::new("/sys/class/net").join(&found.interface_name);
            let number =
                |file| std::fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok();
            Some(Self {
                subnet,
                bridge: folder.join("bridge").exists() || folder.join("tun_flags").exists(),
                speed: number("speed").unwrap_or(0),
                far: number("device/numa_node").is_some_and(|node| node != cpu::numa_node()),
                name: found.interface_name,
            })
        };
        found.filter(|found| found.flags.contains(working)).filter_map(describe).collect()
    }

    fn host(&self) -> IpAddr {
        self.subnet.0
    }

    /// Whether `word` is its name, the start of its name and a `*`, or a subnet that holds it.
    fn matches(&self, word: &str) -> bool {
        match (Subnet::parse(word), word.strip_suffix('*')) {
            (Some(subnet), _) => subnet.contains(self.host()),
            (None, Some(start)) => self.name.starts_with(start),
            (None, None) => self.name == word,
        }
    }
}

/// The interfaces that an endpoint uses. The default has none.
#[derive(Default)]
pub(super) struct Interfaces {
    /// Best first.
    chosen: Vec<Interface>,
    /// Every address of this machine, chosen or not.
    own: Vec<IpAddr>,
}

impl Interfaces {
    pub fn choose(settings: &Settings) -> Result<Self> {
        Self::choose_among(Interface::all(), &settings.tcp_interfaces, log::rank().unwrap_or(0))
    }

    fn choose_among(all: Vec<Interface>, words: &[String], rank: u32) -> Result<Self> {
        let all_excluded = words.first().is_some_and(|word| word.starts_with('^'));
        let (excluded, wanted): (Vec<&str>, Vec<&str>) = words
            .iter()
            .map(String::as_str)
            .partition(|word| all_excluded || word.starts_with('^'));
        let place = |it: &Interface| wanted.iter().position(|word| it.matches(word));
        let mut chosen = all.clone();
        chosen.retain(|it| !excluded.iter().any(|word| it.matches(word.trim_start_matches('^'))));
        chosen.retain(|it| wanted.is_empty() || place(it).is_some());
        if chosen.iter().any(|it| !it.host().is_loopback()) {
            chosen.retain(|it| !it.host().is_loopback());
        }
        let order =
            |it: &Interface| (place(it), it.bridge, Reverse(it.speed), it.host().is_ipv6(), it.far);
        chosen.sort_by_key(order);
        // Ranks take turns, so that small messages do not all crowd one of several equals.
        for equals in chosen.chunk_by_mut(|left, right| order(left) == order(right)) {
            equals.rotate_left(rank as usize % equals.len());
        }
        let absent = wanted.iter().find(|word| !all.iter().any(|it| it.matches(word)));
        let problem = match absent {
            Some(word) => format!("no interface that is up matches {word:?}"),
            None if chosen.is_empty() && !words.is_empty() => "it leaves no interface".into(),
            None => return Ok(Self { chosen, own: all.iter().map(Interface::host).collect() }),
        };
        let real = all.iter().map(|it| format!("{} ({}/{})", it.name, it.host(), it.subnet.1));
        let real = real.collect::<Vec<_>>().join(", ");
        let why = format_args!("HALYARD_TCP_INTERFACES: {problem}. Available: {real}");
        Err(Error::new(ErrorKind::Setting, why))
    }

    /// Listens at one port of as many interfaces as fit in `address`, and adds them to it.
    pub fn listen(
        &self,
        address: &mut Address,
        ports: Option<RangeInclusive<u16>>,
    ) -> Result<Vec<Listener>> {
        let hosts: Vec<_> = self.chosen.iter().map(Interface::host).collect();
        let fitting = address.clone().with_listeners(&hosts, 0);
        let hosts: Vec<_> = fitting.listeners().map(|listener| listener.ip()).collect();
        let mut candidates = ports.clone().map_or(vec![0; PORT_DRAWS], Vec::from_iter);
        // Ranks that start together would otherwise all fight over the first port.
        let first = address.id() as usize % candidates.len();
        candidates.rotate_left(first);
        let mut refusal = None;
        let try_port = |port| match listen_at(&hosts, port) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => None,
            listened => listened.map_err(|cause| refusal = Some(cause)).ok(),
        };
        let Some((listeners, port)) = candidates.into_iter().find_map(try_port) else {
            let range = ports
                .map_or("the kernel's range".into(), |it| format!("{}-{}", it.start(), it.end()));
            let cause = refusal.map_or(String::new(), |cause| format!(": {cause}"));
            let why = format_args!("no TCP port is free in {range}{cause}; see HALYARD_TCP_PORTS");
            return Err(Error::new(ErrorKind::Limit, why));
        };
        let bound: Vec<_> = listeners.iter().filter_map(|it| it.route.host()).collect();
        info!("listening on TCP port {port} of {bound:?}");
        *address = address.clone().with_listeners(&bound, port);
        Ok(listeners)
    }

    /// The place in our order of the interface that shares a subnet with `host`.
    fn facing(&self, host: IpAddr) -> Option<usize> {
        self.chosen.iter().position(|it| it.subnet.contains(host))
    }

    /// Where to dial a peer on another machine: on our own subnets first, then in its order.
    ///
    /// An address that we have too is left out. It is a bridge's, and would lead back here.
    pub fn routes(&self, peer: &Address) -> Vec<SocketAddr> {
        let mut routes: Vec<_> =
            peer.listeners().filter(|it| !self.own.contains(&it.ip())).collect();
        routes.sort_by_key(|route| self.facing(route.ip()).unwrap_or(usize::MAX));
        routes
    }

    /// Further ways to `peer`, each through an interface of its own that is as fast as `first`'s.
    pub fn rails(&self, peer: &Address, first: IpAddr) -> Vec<SocketAddr> {
        let through = |host| self.facing(host).map(|place| &self.chosen[place]);
        let mut used = Vec::from_iter(through(first));
        let mut rails = self.routes(peer);
        rails.retain(|rail| {
            let fresh = through(rail.ip()).filter(|it| {
                let alike = used.first().is_some_and(|first| first.speed == it.speed);
                alike && !it.bridge && used.iter().all(|other| other.name != it.name)
            });
            used.extend(fresh);
            fresh.is_some()
        });
        rails
    }
}

/// Listeners at those of `hosts` that allow one, and their common port. 0 asks for any.
///
/// It fails if `port` is taken at one of them, or was named and is refused at all of them.
fn listen_at(hosts: &[IpAddr], mut port: u16) -> io::Result<(Vec<Listener>, u16)> {
    let (mut listeners, mut refusal) = (Vec::new(), None);
    for &host in hosts {
        match Route::Tcp(SocketAddr::new(host, port)).listen() {
            Ok(listener) => {
                port = listener.port().ok_or(io::ErrorKind::AddrNotAvailable)?;
                listeners.push(listener);
            }
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => return Err(cause),
            Err(cause) => {
                debug!("cannot listen at {host}: {cause}");
                refusal = Some(cause);
            }
        }
    }
    refusal.filter(|_| listeners.is_empty() && port != 0).map_or(Ok((listeners, port)), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(words: &str) -> Result<Interfaces> {
        let all = [
            ("lo", "127.0.0.1/8", 0, false),
            ("docker0", "172.17.0.1/16", 100_000, false),
            ("eth0", "192.0.2.1/24", 1000, false),
            ("ib0", "198.51.100.1/24", 100_000, true),
            ("ib1", "203.0.113.1/24", 100_000, false),
        ];
        let all = all.map(|(name, subnet, speed, far)| {
            let (subnet, bridge) = (Subnet::parse(subnet).unwrap(), name == "docker0");
            Interface { name: name.into(), subnet, bridge, speed, far }
        });
        let words: Vec<_> = words.split_terminator(',').map(String::from).collect();
        Interfaces::choose_among(all.into(), &words, 0)
    }

    #[test]
    fn ranks_take_turns_among_the_nearest_equals() {
        let all = [("ib0", false), ("ib1", true), ("ib2", false)].map(|(name, far)| {
            let subnet = Subnet::parse("192.0.2.1/24").unwrap();
            Interface { name: name.into(), subnet, bridge: false, speed: 1000, far }
        });
        let first =
            |rank| Interfaces::choose_among(all.to_vec(), &[], rank).unwrap().chosen.remove(0);
        assert_eq!([0, 1, 2, 3].map(|rank| first(rank).name), ["ib0", "ib2", "ib0", "ib2"]);
    }

    #[test]
    fn fast_near_interfaces_come_first_unless_the_user_gives_an_order() {
        for (words, order) in [
            ("", &["ib1", "ib0", "eth0", "docker0"][..]),
            ("eth0,ib*", &["eth0", "ib1", "ib0"]),
            ("^ib*,docker0", &["eth0"]),
            ("198.51.0.0/16", &["ib0"]),
            ("lo", &["lo"]),
        ] {
            let chosen = choose(words).unwrap().chosen;
            assert_eq!(chosen.iter().map(|it| &it.name).collect::<Vec<_>>(), order, "{words}");
        }
    }

    #[test]
    fn absent_interface_is_an_error_that_lists_the_real_ones() {
        let error = choose("eth0,eth7").err().unwrap().to_string();
        assert!(error.contains("\"eth7\"") && error.contains("eth0 (192.0.2.1/24)"), "{error}");
    }

    #[test]
    fn forbidden_ports_are_an_error_that_gives_the_cause() {
        halyard_tests::in_time(|| {
            halyard_tests::refuse(&[libc::SYS_bind]);
            let listened =
                choose("lo").unwrap().listen(&mut Address::new(1, [1; 16]), Some(80..=81));
            let error = listened.err().unwrap().to_string();
            assert!(
                error.contains("HALYARD_TCP_PORTS") && error.contains("not permitted"),
                "{error}"
            );
        });
    }

    #[test]
    fn rails_are_as_fast_as_the_first_route_and_never_lead_home() {
        let hosts = ["172.17.0.1", "192.0.2.2", "198.51.100.2", "203.0.113.2"];
        let hosts = hosts.map(|host| host.parse().unwrap());
        let (peer, interfaces) =
            (Address::new(1, [1; 16]).with_listeners(&hosts, 9), choose("").unwrap());
        let only_hosts =
            |routes: Vec<SocketAddr>| Vec::from_iter(routes.iter().map(SocketAddr::ip));
        assert_eq!(only_hosts(interfaces.routes(&peer)), [hosts[3], hosts[2], hosts[1]]);
        assert_eq!(only_hosts(interfaces.rails(&peer, hosts[3])), [hosts[2]]);
    }
}
