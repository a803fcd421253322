//! An open device. All endpoints of a process share it, so memory is registered once for them all.

use std::process;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use halyard_config::Settings;
use halyard_hal::{Result, Rights, Span};
use rdma_sys::{ibv_context, ibv_device_attr, ibv_pd};

use crate::library::{Verbs, unsupported};
use crate::port::with_devices;
use crate::{Memory, Owned, Port, cache};

/// What `ibv_is_fork_initialized` says when a fork would take pinned pages from the parent.
const FORK_UNPROTECTED: i32 = 0;

/// A device's context and protection domain.
pub(crate) struct Domain {
    pub verbs: &'static Verbs,
    pub name: String,
    pub process: u32,
    pub protection: Owned<ibv_pd>,
    context: Owned<ibv_context>,
}

/// An open device.
pub struct Nic {
    domain: Arc<Domain>,
    limits: ibv_device_attr,
    cache_bytes: usize,
}

impl Nic {
    /// The device of `port`, opened if this process has not yet done so.
    pub fn open(port: &Port, settings: &Settings) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Weak<Nic>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|nic| nic.strong_count() > 0);
        let fits =
            |nic: &Arc<Self>| nic.domain.name == port.device && nic.domain.process == process::id();
        if let Some(nic) = open.iter().filter_map(Weak::upgrade).find(fits) {
            return Ok(nic);
        }
        let nic = Arc::new(Self::open_anew(port.device.clone(), settings)?);
        open.push(Arc::downgrade(&nic));
        Ok(nic)
    }

    fn open_anew(name: String, settings: &Settings) -> Result<Self> {
        let verbs = Verbs::get()?;
        let (context, limits) = with_devices(|devices| {
            let device = devices.iter().find(|device| device.name == name);
            device.ok_or_else(|| unsupported(format_args!("{name} has gone")))?.open()
        })?;
        // SAFETY: the context is open, and `Domain` closes it after the protection domain.
        let protection = unsafe {
            if verbs.ibv_is_fork_initialized.is_none_or(|ask| ask() == FORK_UNPROTECTED) {
                verbs.ibv_fork_init.map(|protect| protect());
            }
            let made = (verbs.ibv_alloc_pd)(context.as_ptr());
            Owned::new(made, verbs.ibv_dealloc_pd, "make a protection domain")?
        };
        let domain = Arc::new(Domain { verbs, name, process: process::id(), protection, context });
        Ok(Self { domain, limits, cache_bytes: settings.rdma_cache_bytes })
    }

    /// Its context, valid for as long as it is.
    pub fn context(&self) -> *mut ibv_context {
        self.domain.context.as_ptr()
    }

    /// The protection domain of all its registrations.
    pub fn protection_domain(&self) -> *mut ibv_pd {
        self.domain.protection.as_ptr()
    }

    /// What it can hold and do.
    pub fn limits(&self) -> &ibv_device_attr {
        &self.limits
    }

    /// Registers exactly `span`, under keys that end with the result. Peers get `rights`, and the
    /// device may write there for us unless the memory is read-only.
    ///
    /// # Safety
    /// The span stays mapped until the result is dropped.
    pub unsafe fn register(&self, span: Span, rights: Rights) -> Result<Memory> {
        cache::register(&self.domain, span, rights)
    }

    /// A registration that covers `span` for the length of a transfer, from the cache if it can be.
    /// Peers may read it, and the device may write to it for us if it is `written`.
    ///
    /// # Safety
    /// As for [`Nic::register`].
    pub unsafe fn borrow(&self, span: Span, written: bool) -> Result<Memory> {
        cache::borrow(&self.domain, span, written, self.cache_bytes)
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        cache::forget(&self.domain);
    }
}
