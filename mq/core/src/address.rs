//! The name by which others reach an endpoint.
//!
//! An address holds ways to make first contact and a secret; all else is exchanged on connect.
//! Only [`Address::to_bytes`] and `Display` give the secret away.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use halyard_hal::{Error, ErrorKind, Result};
use zerocopy::byteorder::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

const FORMAT: u8 = 0xa1;
const HOST_BYTES: usize = 28;

/// What a caller must know to be let in.
pub(crate) type Secret = [u8; 16];

/// All that another endpoint needs to reach this one. Treat it as a password.
///
/// It prints as one word of hexadecimal digits, and parses from that.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(Fields);

#[derive(Clone, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fields {
    format: u8,
    /// Bit `n` is set if host `n` is IPv6.
    families: u8,
    port: U16,
    id: U64,
    secret: Secret,
    /// IP addresses end to end, then zeros.
    hosts: [u8; HOST_BYTES],
}

impl Address {
    /// The length of an address in bytes.
    pub const LENGTH: usize = size_of::<Fields>();

    /// An address that only this machine can reach.
    pub(crate) fn new(id: u64, secret: Secret) -> Self {
        let (port, hosts) = (U16::ZERO, [0; HOST_BYTES]);
        Self(Fields { format: FORMAT, families: 0, port, id: id.into(), secret, hosts })
    }

    /// Adds a TCP port at as many of `hosts` as there is room for, earlier ones first.
    pub(crate) fn with_listeners(mut self, hosts: &[IpAddr], port: u16) -> Self {
        let (mut bytes, mut count) = (Vec::new(), 0);
        for host in hosts {
            let octets = match host {
                IpAddr::V4(host) => host.octets().to_vec(),
                IpAddr::V6(host) => host.octets().to_vec(),
            };
            if bytes.len() + octets.len() <= HOST_BYTES {
                bytes.extend(octets);
                self.0.families |= u8::from(host.is_ipv6()) << count;
                count += 1;
            }
        }
        self.0.hosts[..bytes.len()].copy_from_slice(&bytes);
        self.0.port = port.into();
        self
    }

    /// The address as bytes, for a launcher or a peer to carry.
    pub fn to_bytes(&self) -> [u8; Self::LENGTH] {
        transmute!(self.0.clone())
    }

    /// Reads what [`Address::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let fields = Fields::read_from_bytes(bytes).map_err(|_| {
            invalid(format_args!("it has {} bytes instead of {}", bytes.len(), Self::LENGTH))
        })?;
        match fields.format {
            FORMAT => Ok(Self(fields)),
            other => Err(invalid(format_args!("its format is {other:#x} instead of {FORMAT:#x}"))),
        }
    }

    /// The 64 bits that stand for the address of an endpoint from [`Engine::open_in_job`]: its first
    /// IPv4 host and its port, if it has them, and random bits. They are no secret.
    ///
    /// [`Engine::open_in_job`]: crate::raw::Engine::open_in_job
    #[doc(hidden)]
    pub fn short(&self) -> u64 {
        self.id()
    }

    /// The address for which [`Address::short`] gave `short`, in the job with this `secret`.
    #[doc(hidden)]
    pub fn from_short(short: u64, secret: [u8; 16]) -> Self {
        let (host, port) = (Ipv4Addr::from_bits((short >> 32) as u32), (short >> 16) as u16);
        let hosts = Vec::from_iter((port != 0).then_some(host.into()));
        Self::new(short, secret).with_listeners(&hosts, port)
    }

    /// This address with an id that says where it listens.
    pub(crate) fn shortened(mut self) -> Self {
        let place = self.listeners().find_map(|listener| match listener {
            SocketAddr::V4(it) => Some(u64::from(it.ip().to_bits()) << 16 | u64::from(it.port())),
            SocketAddr::V6(_) => None,
        });
        if place.is_none() && self.listeners().next().is_some() {
            halyard_config::warn_once!(
                "other machines cannot reach this endpoint by a 64-bit id: it has no IPv4 interface"
            );
        }
        let place = place.map_or(self.id() >> 32 << 32, |place| place << 16);
        self.0.id = (place | self.id() & 0xffff).into();
        self
    }

    /// Tells this endpoint from all others. It is no secret.
    pub(crate) fn id(&self) -> u64 {
        self.0.id.get()
    }

    pub(crate) fn secret(&self) -> &Secret {
        &self.0.secret
    }

    /// Where the endpoint listens for TCP, best first.
    #[doc(hidden)]
    pub fn listeners(&self) -> impl Iterator<Item = SocketAddr> {
        fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
            rest.split_off(..N)?.try_into().ok()
        }
        let mut rest = &self.0.hosts[..];
        (0..u8::BITS)
            .map_while(move |index| match self.0.families >> index & 1 {
                0 => take::<4>(&mut rest).map(IpAddr::from),
                _ => take::<16>(&mut rest).map(IpAddr::from),
            })
            .take_while(|host| !host.is_unspecified())
            .map(|host| SocketAddr::new(host, self.0.port.get()))
    }
}

fn invalid(why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, format_args!("not a Halyard address: {why}"))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Address")
            .field("id", &format_args!("{:016x}", self.id()))
            .field("listeners", &self.listeners().collect::<Vec<_>>())
            .finish_non_exhaustive()
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: Option<Vec<u32>> = text.trim().chars().map(|each| each.to_digit(16)).collect();
        let digits = digits.ok_or_else(|| invalid("it holds more than hexadecimal digits"))?;
        let (seen, wanted) = (digits.len(), 2 * Self::LENGTH);
        if seen != wanted {
            return Err(invalid(format_args!("it has {seen} digits instead of {wanted}")));
        }
        let bytes: Vec<u8> = digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect();
        Self::from_bytes(&bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(texts: &[&str]) -> Vec<IpAddr> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn address_survives_text_and_bytes() {
        let address = Address::new(7, [0xcd; 16]).with_listeners(&hosts(&["192.0.2.1"]), 4000);
        assert_eq!(format!(" {address}\n").parse::<Address>().unwrap(), address);
        assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap(), address);
    }

    #[test]
    fn short_address_keeps_the_first_ipv4_listener() {
        let local = Address::new(u64::MAX, [1; 16]);
        let offered = hosts(&["2001:db8::1", "192.0.2.1", "192.0.2.2"]);
        for (address, kept) in [(local.clone(), 1..1), (local.with_listeners(&offered, 9), 1..2)] {
            let short = address.shortened().short();
            let port = if kept.is_empty() { 0 } else { 9 };
            let expected = Address::new(short, [1; 16]).with_listeners(&offered[kept], port);
            assert_eq!(Address::from_short(short, [1; 16]), expected);
        }
    }

    #[test]
    fn hosts_that_do_not_fit_are_left_out() {
        let offered = hosts(&["192.0.2.1", "2001:db8::1", "2001:db8::2", "192.0.2.2"]);
        let address = Address::new(7, [1; 16]).with_listeners(&offered, 4000);
        let kept: Vec<_> = address.listeners().map(|listener| listener.ip()).collect();
        assert_eq!(kept, [offered[0], offered[1], offered[3]]);
    }

    #[test]
    fn secret_stays_out_of_debug_output_and_errors() {
        let address = Address::new(7, [0xcd; 16]);
        let error = address.to_string()[2..].parse::<Address>().unwrap_err();
        assert!(error.to_string().contains("110 digits instead of 112"), "{error}");
        let shown = format!("{address:?} {error:?}");
        assert!(!shown.contains("cd") && !shown.contains("205"), "{shown}");
    }
}
