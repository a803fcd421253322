//! GDRCopy: the CPU loads and stores GPU memory through the GPU's PCIe window.
//!
//! Pinning a page takes up to a millisecond, so a page is pinned only when it is used again, and
//! then kept in a bounded cache. Pages are known by their allocation's id, so a new allocation at
//! an old address finds none.

use std::collections::HashMap;
use std::ffi::{c_int, c_ulong, c_void};
use std::sync::OnceLock;

use halyard_hal::{Error, Result};
use libloading::Library;

use crate::driver::unsupported;
use crate::{Allocation, Allocator};

const PAGE: u64 = 64 << 10;

type Session = *mut c_void;
/// A `gdr_mh_t`, which is a struct of one word.
#[derive(Clone, Copy)]
#[repr(C)]
struct Pin(c_ulong);
type CopyCall = unsafe extern "C" fn(Pin, *mut u8, *const u8, usize) -> c_int;

/// libgdrapi, with its driver open.
struct Api {
    session: Session,
    pin: unsafe extern "C" fn(Session, c_ulong, usize, u64, u32, *mut Pin) -> c_int,
    unpin: unsafe extern "C" fn(Session, Pin) -> c_int,
    map: unsafe extern "C" fn(Session, Pin, *mut *mut u8, usize) -> c_int,
    unmap: unsafe extern "C" fn(Session, Pin, *mut u8, usize) -> c_int,
    store: CopyCall,
    load: CopyCall,
    /// The library keeps a list of its pins with no lock.
    lock: std::sync::Mutex<()>,
    _library: Library,
}

// SAFETY: the session is only used under the lock.
unsafe impl Send for Api {}
// SAFETY: as above.
unsafe impl Sync for Api {}

impl Api {
    fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        fn find<T: Copy>(library: &Library, name: &str) -> Result<T> {
            // SAFETY: each caller's type is that of `gdrapi.h`.
            let symbol = unsafe { library.get::<T>(name.as_bytes()) };
            symbol.map(|it| *it).map_err(|_| unsupported(format_args!("libgdrapi has no {name}")))
        }
        // SAFETY: its constructors only look at the CPU.
        let library = unsafe { Library::new("libgdrapi.so.2") }.map_err(|_| {
            unsupported("cannot load libgdrapi.so.2; install GDRCopy, or add it to LD_LIBRARY_PATH")
        })?;
        // SAFETY: it takes no arguments.
        let session = unsafe { find::<unsafe extern "C" fn() -> Session>(&library, "gdr_open")?() };
        if session.is_null() {
            return Err(unsupported("cannot open /dev/gdrdrv; load the kernel module gdrdrv"));
        }
        Ok(Self {
            session,
            pin: find(&library, "gdr_pin_buffer")?,
            unpin: find(&library, "gdr_unpin_buffer")?,
            map: find(&library, "gdr_map")?,
            unmap: find(&library, "gdr_unmap")?,
            store: find(&library, "gdr_copy_to_mapping")?,
            load: find(&library, "gdr_copy_from_mapping")?,
            lock: std::sync::Mutex::new(()),
            _library: library,
        })
    }
}

/// Fails, with the reason and how to mend it, unless GDRCopy is there.
pub fn probe_gdrcopy() -> Result<()> {
    Api::get().map(drop)
}

fn check(function: &str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(unsupported(format_args!("{function} failed with the code {code}"))),
    }
}

/// One pinned page.
struct Mapping {
    api: &'static Api,
    pin: Pin,
    address: *mut u8,
}

// SAFETY: any thread may use a mapping.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(api: &'static Api, allocation: &Allocation, page: u64) -> Result<Self> {
        let (mut pin, length) = (Pin(0), PAGE as usize);
        let _entered = allocation.context()?.enter()?;
        let held = api.lock.lock();
        // SAFETY: each call writes one value.
        unsafe {
            check("gdr_pin_buffer", (api.pin)(api.session, page, length, 0, 0, &mut pin))?;
            let mut address = std::ptr::null_mut();
            let code = (api.map)(api.session, pin, &mut address, length);
            drop(held);
            let this =
                Self { api, pin, address: if code == 0 { address } else { std::ptr::null_mut() } };
            check("gdr_map", code).map(|()| this)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (Self { api, pin, address }, _held) = (&*self, self.api.lock.lock());
        // SAFETY: both were ours. Neither call waits for a kernel.
        unsafe {
            if !address.is_null() {
                (api.unmap)(api.session, *pin, *address, PAGE as usize);
            }
            (api.unpin)(api.session, *pin);
        }
    }
}

enum Page {
    Seen,
    Mapped(Mapping),
    Refused(Error),
}

pub(crate) struct Cache {
    /// By allocation id and address, each with the time of its last use.
    pages: HashMap<(u64, u64), (Page, u64)>,
    capacity: usize,
    clock: u64,
}

impl Cache {
    pub fn new(bytes: usize) -> Self {
        Self { pages: HashMap::new(), capacity: bytes / PAGE as usize, clock: 0 }
    }

    /// Copies `length` bytes between `device`, which is in `allocation`, and `host`. `false` means
    /// that another path must do all of it.
    ///
    /// # Safety
    /// Both ranges are valid for that.
    pub unsafe fn copy(
        &mut self,
        allocation: &Allocation,
        device: u64,
        host: *mut u8,
        length: usize,
        to_device: bool,
    ) -> Result<bool> {
        let end = device + length as u64;
        // The driver may move the other kinds.
        let fixed = matches!(allocation.allocator, Allocator::Plain | Allocator::Virtual);
        let suits = fixed && self.capacity > 0 && end <= allocation.end();
        let Some(api) = suits.then(Api::get).and_then(Result::ok) else { return Ok(false) };
        let mut whole = true;
        for page in (device / PAGE * PAGE..end).step_by(PAGE as usize) {
            let Some(mapping) = self.mapping(api, allocation, page)? else {
                whole = false;
                continue;
            };
            let (start, stop) = (device.max(page), end.min(page + PAGE));
            let mapped = mapping.address.wrapping_add((start - page) as usize);
            let (host, length) =
                (host.wrapping_add((start - device) as usize), (stop - start) as usize);
            // SAFETY: the caller's promise, and the piece lies in the mapping.
            unsafe {
                match to_device {
                    true => {
                        check("gdr_copy_to_mapping", (api.store)(mapping.pin, mapped, host, length))
                    }
                    false => check(
                        "gdr_copy_from_mapping",
                        (api.load)(mapping.pin, host, mapped, length),
                    ),
                }
            }?;
        }
        Ok(whole)
    }

    fn mapping(
        &mut self,
        api: &'static Api,
        allocation: &Allocation,
        page: u64,
    ) -> Result<Option<&Mapping>> {
        let key = (allocation.id, page);
        self.clock += 1;
        if !self.pages.contains_key(&key) {
            if self.pages.len() >= self.capacity {
                // The older half at once, so that finding it is rare.
                let mut times = Vec::from_iter(self.pages.values().map(|(_, used)| *used));
                let median = *times.select_nth_unstable((self.capacity - 1) / 2).1;
                self.pages.retain(|_, (_, used)| *used > median);
            }
            self.pages.insert(key, (Page::Seen, self.clock));
            return Ok(None);
        }
        let Some((state, used)) = self.pages.get_mut(&key) else { return Ok(None) };
        *used = self.clock;
        if let Page::Seen = state {
            *state = Mapping::new(api, allocation, page).map_or_else(Page::Refused, Page::Mapped);
        }
        match state {
            Page::Mapped(mapping) => Ok(Some(mapping)),
            Page::Refused(error) => Err(error.clone()),
            Page::Seen => Ok(None),
        }
    }
}
