//! Keys, and the one check that both ends make against them.

use halyard_hal::{Error, ErrorKind, Result, Rights};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::action::Action;

/// Whose atomic instructions act on a region. Those of two domains are not atomic with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicDomain {
    /// The processors of the owner's machine, so the owner may use its own atomics as well.
    Cpu,
    /// The owner's NIC, so that other machines need no help from the owner's service thread.
    /// Everybody's atomics go through that NIC, the owner's too.
    Nic,
    /// The owner's Halyard, which copies the word from its GPU and back under a lock. A region on a
    /// GPU has this domain in place of `Cpu`. A kernel's own atomics are no part of it.
    Owner,
}

/// All that a peer needs to know of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub(super) id: u64,
    pub(super) origin: u64,
    pub(super) length: u64,
    pub(super) rights: Rights,
    /// Whether a file stands behind the memory, which local peers can map.
    pub(super) mappable: bool,
    pub(super) atomic_domain: AtomicDomain,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Packed {
    format: [u8; 5],
    rights: u8,
    atomic_domain: u8,
    mappable: u8,
    id: U64,
    origin: U64,
    length: U64,
}

const FORMAT: [u8; 5] = *b"HKEY1";

impl Key {
    /// The length of a packed key.
    pub const PACKED_BYTES: usize = size_of::<Packed>();

    /// The bare 64-bit key, for [`Location::bare`](super::Location::bare).
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The address by which peers name the region's first byte.
    #[doc(hidden)]
    pub fn origin(&self) -> u64 {
        self.origin
    }

    /// The region's length in bytes.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// What the key allows.
    pub fn rights(&self) -> Rights {
        self.rights
    }

    /// Whose atomics act on the region.
    pub fn atomic_domain(&self) -> AtomicDomain {
        self.atomic_domain
    }

    /// Whether a processor may carry out `action` on the region.
    #[inline(always)]
    pub(super) fn suits_cpu(&self, action: &Action) -> bool {
        !matches!(action, Action::Atomic(..)) || self.atomic_domain == AtomicDomain::Cpu
    }

    /// The key as bytes that mean the same on every machine.
    pub fn pack(&self) -> [u8; Self::PACKED_BYTES] {
        zerocopy::transmute!(Packed {
            format: FORMAT,
            rights: self.rights.bits(),
            atomic_domain: self.atomic_domain() as u8,
            mappable: self.mappable.into(),
            id: self.id.into(),
            origin: self.origin.into(),
            length: self.length.into(),
        })
    }

    /// The key that [`Key::pack`] turned into `bytes`.
    pub fn unpack(bytes: &[u8]) -> Result<Self> {
        let parse = |packed: Packed| {
            let domains = [AtomicDomain::Cpu, AtomicDomain::Nic, AtomicDomain::Owner];
            (packed.format == FORMAT).then_some(Self {
                atomic_domain: *domains.get(usize::from(packed.atomic_domain))?,
                id: packed.id.get(),
                origin: packed.origin.get(),
                length: packed.length.get(),
                rights: Rights::from_bits(packed.rights)?,
                mappable: packed.mappable != 0,
            })
        };
        Packed::read_from_bytes(bytes).ok().and_then(parse).ok_or_else(|| {
            let (seen, wanted) = (bytes.len(), Self::PACKED_BYTES);
            let message = format!(
                "these {seen} bytes are not a packed key; pass the {wanted} that the owner packed"
            );
            Error::new(ErrorKind::Invalid, message)
        })
    }

    /// The offset of `access` in the region, if the key allows it.
    #[inline(always)]
    pub(super) fn admit(&self, access: Access) -> Verdict<usize> {
        let offset = access.address.wrapping_sub(self.origin);
        if offset > self.length || access.length > self.length - offset {
            Err(Refusal::Range)
        } else if !self.rights.contains(access.needs) {
            Err(Refusal::Rights)
        } else if !access.suits(access.address) {
            Err(Refusal::Alignment)
        } else {
            Ok(offset as usize)
        }
    }
}

/// What an operation asks of a region.
#[derive(Clone, Copy, Debug)]
pub(super) struct Access {
    pub key: u64,
    pub address: u64,
    pub length: u64,
    pub needs: Rights,
}

impl Access {
    /// Whether `address` is aligned well enough.
    #[inline(always)]
    fn suits(&self, address: u64) -> bool {
        self.needs != Rights::ATOMIC || address & (self.length - 1) == 0
    }

    /// Checks the real address too, since a zero-based region may start anywhere.
    #[inline(always)]
    pub fn aligned(&self, pointer: *mut u8) -> Verdict<*mut u8> {
        if self.suits(pointer.addr() as u64) { Ok(pointer) } else { Err(Refusal::Alignment) }
    }
}

/// Why an access is not allowed. The numbers travel in replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Key = 1,
    Range,
    Rights,
    Alignment,
    Unmapped,
    Nic,
    Gpu,
}

pub(super) type Verdict<T> = std::result::Result<T, Refusal>;

impl Refusal {
    pub fn from_number(number: u32) -> Option<Self> {
        let all = [
            Self::Key,
            Self::Range,
            Self::Rights,
            Self::Alignment,
            Self::Unmapped,
            Self::Nic,
            Self::Gpu,
        ];
        all.into_iter().find(|&refusal| refusal as u32 == number)
    }

    /// The error for the caller who asked for `access` to the memory of `owner`.
    #[cold]
    pub fn explain(self, owner: impl std::fmt::Display, access: Access) -> Error {
        let (kind, reason) = match self {
            Self::Key => (ErrorKind::Access, "no region has that key; it may be deregistered"),
            Self::Range => (ErrorKind::Access, "that range is not inside the region"),
            Self::Rights => (ErrorKind::Access, "the region was registered without that right"),
            Self::Alignment => (ErrorKind::Invalid, "an atomic must be aligned to its size"),
            Self::Unmapped => (ErrorKind::Access, "that memory is unmapped or protected"),
            Self::Nic => (ErrorKind::System, "the owner's NIC failed; its log says how"),
            Self::Gpu => (ErrorKind::System, "the owner's GPU failed; its log says how"),
        };
        let verb = match access.needs {
            Rights::READ => "get",
            Rights::WRITE => "put",
            Rights::ATOMIC => "run an atomic on",
            _ => "reach",
        };
        let Access { key, address, length, .. } = access;
        let what = format_args!("{length} bytes at {address:#x} of {owner} with key {key:#x}");
        Error::new(kind, format_args!("cannot {verb} {what}: {reason}"))
    }
}
