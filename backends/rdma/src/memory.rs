//! One registration with one device.

use std::ops::Range;
use std::sync::Arc;

use halyard_config::format_size;
use halyard_hal::{ErrorKind, Result, Rights};
use rdma_sys::{ibv_access_flags as Access, ibv_mr};

use crate::Owned;
use crate::nic::Domain;

/// Pinned pages, and the keys by which a device reaches them at their own addresses.
pub(crate) struct Pinned {
    _region: Owned<ibv_mr>,
    pub domain: Arc<Domain>,
    pub range: Range<usize>,
    pub local_key: u32,
    pub remote_key: u32,
    pub rights: Rights,
    pub writable: bool,
}

impl Pinned {
    /// Pins `range` for writing, or if it need not be `written` and cannot be, for reading.
    pub fn new(
        domain: &Arc<Domain>,
        range: Range<usize>,
        rights: Rights,
        written: bool,
    ) -> Result<Self> {
        Self::with_access(domain, range.clone(), rights, true).or_else(|error| match error.kind() {
            ErrorKind::System if !written => Self::with_access(domain, range, rights, false),
            _ => Err(error),
        })
    }

    fn with_access(
        domain: &Arc<Domain>,
        range: Range<usize>,
        rights: Rights,
        writable: bool,
    ) -> Result<Self> {
        let wishes = [
            (writable, Access::IBV_ACCESS_LOCAL_WRITE),
            (rights.contains(Rights::READ), Access::IBV_ACCESS_REMOTE_READ),
            (rights.contains(Rights::WRITE), Access::IBV_ACCESS_REMOTE_WRITE),
            (rights.contains(Rights::ATOMIC), Access::IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let access = wishes.iter().filter(|wish| wish.0).fold(0, |all, wish| all | wish.1.0);
        let (verbs, protection) = (domain.verbs, domain.protection.as_ptr());
        let (start, length) = (range.start, range.len());
        let action = format!("register {} with {}", format_size(length), domain.name);
        // SAFETY: the kernel checks the range, and `domain` outlives the region.
        let (region, local_key, remote_key) = unsafe {
            let made = (verbs.ibv_reg_mr_iova2)(protection, start as _, length, start as _, access);
            (Owned::new(made, verbs.ibv_dereg_mr, &action)?, (*made).lkey, (*made).rkey)
        };
        let domain = domain.clone();
        Ok(Self { _region: region, domain, range, local_key, remote_key, rights, writable })
    }
}
