//! The GPUs that this process sees.
//!
//! An ordinal means nothing to another process, which may see other GPUs. Peers speak of a [`Uuid`].

use std::ffi::{CStr, c_char};
use std::fmt;
use std::sync::OnceLock;

use halyard_hal::{Error, ErrorKind, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::sys::{self, CUdevice_attribute};
use crate::{Driver, cu};

/// Names a GPU in every process.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(transparent)]
pub struct Uuid(pub [u8; 16]);

impl fmt::Display for Uuid {
    /// As `nvidia-smi -L` prints it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GPU")?;
        self.0.iter().enumerate().try_for_each(|(index, byte)| {
            let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
            write!(f, "{dash}{byte:02x}")
        })
    }
}

/// One GPU.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// Its number in this process, which is also its `CUdevice`.
    pub ordinal: i32,
    /// Its name in every process.
    pub uuid: Uuid,
    /// The model.
    pub name: String,
    /// As sysfs spells it: `0000:3b:00.0`.
    pub pci_address: String,
}

impl Gpu {
    /// All that are visible, by ordinal.
    pub fn all() -> Result<&'static [Self]> {
        static ALL: OnceLock<Result<Vec<Gpu>>> = OnceLock::new();
        let list = || {
            Driver::get()?;
            let mut count = 0;
            // SAFETY: it writes one integer.
            unsafe { cu!(cuDeviceGetCount(&mut count)) }?;
            (0..count).map(Self::describe).collect()
        };
        ALL.get_or_init(list).as_deref().map_err(Error::clone)
    }

    /// The one with this ordinal.
    pub fn get(ordinal: i32) -> Result<&'static Self> {
        let all = Self::all()?;
        all.get(ordinal as usize).ok_or_else(|| {
            let why = format_args!("there is no GPU {ordinal}; this process sees {}", all.len());
            Error::new(ErrorKind::Invalid, why)
        })
    }

    /// The one that a peer means, if this process sees it.
    pub fn find(uuid: Uuid) -> Option<&'static Self> {
        Self::all().ok()?.iter().find(|gpu| gpu.uuid == uuid)
    }

    fn describe(ordinal: i32) -> Result<Self> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        let (mut name, mut bus) = ([0u8; 128], [0u8; 32]);
        // SAFETY: each call writes at most the length that it is told.
        unsafe {
            cu!(cuDeviceGetUuid_v2(&mut uuid, ordinal))?;
            cu!(cuDeviceGetName(name.as_mut_ptr().cast::<c_char>(), 127, ordinal))?;
            cu!(cuDeviceGetPCIBusId(bus.as_mut_ptr().cast::<c_char>(), 31, ordinal))?;
        }
        let text = |bytes: &[u8]| {
            CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
        };
        let uuid = Uuid(zerocopy::transmute!(uuid.bytes));
        Ok(Self { ordinal, uuid, name: text(&name), pci_address: text(&bus).to_lowercase() })
    }

    /// The value of an attribute, or 0 if this driver does not know it.
    pub fn attribute(&self, attribute: CUdevice_attribute) -> i32 {
        let mut value = 0;
        // SAFETY: it writes one integer.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, self.ordinal)) }
            .map_or(0, |()| value)
    }

    /// Whether this process runs on it beside others, through MPS, rather than in turns.
    pub fn under_mps(&self) -> bool {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED) != 0
    }

    /// Whether it can load and store the memory of `other`.
    pub fn reaches(&self, other: &Self) -> bool {
        let mut can = 0;
        self.ordinal == other.ordinal
            // SAFETY: it writes one integer.
            || unsafe { cu!(cuDeviceCanAccessPeer(&mut can, self.ordinal, other.ordinal)) }
                .is_ok_and(|()| can != 0)
    }
}
