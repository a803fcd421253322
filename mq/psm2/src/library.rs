//! The library's start and end, and the list of open endpoints.

use std::ffi::{c_char, c_int};
use std::fs::File;
use std::io::Read;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use halyard_config::{Origin, Settings, info};

use crate::abi::{OpenOptions, Out, given, room};
use crate::endpoint::{Endpoint, Uuid};
use crate::error::{Code, Result, bad, call, failure};

const VERSION: [c_int; 2] = [2, 2];
/// `PSM2_MULTI_EP_CAP` and `PSM2_LIB_REFCOUNT_CAP`.
const CAPABILITIES: u64 = 0b11;
/// `PSM2_EP_CLOSE_FORCE`.
pub const FORCE: c_int = 1;

struct Library {
    /// Calls of `psm2_init` that no `psm2_finalize` has matched.
    users: usize,
    finalized: bool,
    /// Oldest first.
    endpoints: Vec<Arc<Endpoint>>,
}

fn library() -> MutexGuard<'static, Library> {
    static LIBRARY: Mutex<Library> =
        Mutex::new(Library { users: 0, finalized: false, endpoints: Vec::new() });
    LIBRARY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn started() -> Result<()> {
    match library().users {
        0 => Err(failure(Code::NOT_STARTED, "psm2_init must come first, and psm2_finalize last")),
        _ => Ok(()),
    }
}

/// The open endpoints, of which there must be one.
pub fn endpoints() -> Result<Vec<Arc<Endpoint>>> {
    started()?;
    let endpoints = library().endpoints.clone();
    if endpoints.is_empty() {
        Err(failure(Code::CLOSED, "no endpoint is open"))
    } else {
        Ok(endpoints)
    }
}

/// [`call`], for a function that is rare enough to check that its endpoint is open, and keep it so.
pub fn call_on(handle: *const Endpoint, body: impl FnOnce(&Endpoint) -> Result) -> Code {
    let open = library().endpoints.iter().find(|open| Arc::as_ptr(open) == handle).cloned();
    call(open.as_deref(), || {
        started()?;
        body(open.as_ref().ok_or_else(|| failure(Code::CLOSED, "the endpoint is not open"))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn psm2_init(major: Option<&mut c_int>, minor: Option<&mut c_int>) -> Code {
    call(None, || {
        let mut library = library();
        if library.finalized {
            return Ok(Code::FINALIZED);
        }
        let (Some(major), Some(minor)) = (major, minor) else { return Ok(Code::PARAMETER) };
        if library.users == 0 {
            if !(1..=VERSION[0]).contains(major) {
                let text = format!("the program wants PSM2 {major}.{minor}, and this is 2.2");
                return Err(failure(Code::BAD_VERSION, text));
            }
            introduce(&Settings::load_for_psm2().map_err(bad)?);
        }
        library.users += 1;
        [*major, *minor] = VERSION;
        Ok(Code::OK)
    })
}

fn introduce(settings: &Settings) {
    info!("this libpsm2 is Halyard {}", env!("CARGO_PKG_VERSION"));
    for entry in settings.entries() {
        if let Origin::Alias(variable) = entry.origin {
            info!("{variable} gives {}={}", entry.name, entry.value);
        }
    }
    for (variable, why) in halyard_config::psm2::ignored() {
        info!("{variable} has no meaning here: {why}");
    }
}

#[unsafe(no_mangle)]
extern "C" fn psm2_finalize() -> Code {
    call(None, || {
        started()?;
        let mut library = library();
        library.users = library.users.saturating_sub(1);
        if library.users == 0 {
            library.finalized = true;
            let endpoints = mem::take(&mut library.endpoints);
            drop(library);
            for endpoint in endpoints {
                endpoint.close(None);
            }
        }
        Ok(Code::OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn psm2_get_capability_mask(wanted: u64) -> u64 {
    wanted & CAPABILITIES
}

#[unsafe(no_mangle)]
extern "C" fn psm2_uuid_generate(uuid: Option<&mut Uuid>) {
    call(None, || {
        let uuid = given(uuid, "uuid_out")?;
        let read = File::open("/dev/urandom").and_then(|mut source| source.read_exact(uuid));
        read.map_err(|cause| halyard::Error::system("read /dev/urandom", cause))?;
        // Version 4 of the standard variant.
        (uuid[6], uuid[8]) = (uuid[6] & 0x0f | 0x40, uuid[8] & 0x3f | 0x80);
        Ok(Code::OK)
    });
}

#[unsafe(no_mangle)]
extern "C" fn psm2_ep_open_opts_get_defaults(options: Out<'_, OpenOptions>) -> Code {
    call(None, || {
        started()?;
        given(options, "opts")?.write(OpenOptions::DEFAULT);
        Ok(Code::OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn psm2_ep_open(
    uuid: Option<&Uuid>,
    options: Option<&OpenOptions>,
    handle: Out<'_, *const Endpoint>,
    id: Out<'_, u64>,
) -> Code {
    call(None, || {
        started()?;
        let (uuid, handle, id) = (given(uuid, "uuid")?, given(handle, "ep")?, given(id, "epid")?);
        let mut settings = Settings::load_for_psm2().map_err(bad)?;
        if let Some(&OpenOptions { service_level: level @ 1.., .. }) = options
            && settings.rdma_service_level == 0
        {
            settings.set("RDMA_SERVICE_LEVEL", &level.to_string()).map_err(bad)?;
        }
        let endpoint = Endpoint::open(&settings, *uuid)?;
        handle.write(Arc::as_ptr(&endpoint));
        id.write(endpoint.id);
        library().endpoints.push(endpoint);
        Ok(Code::OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn psm2_ep_close(handle: *const Endpoint, mode: c_int, timeout: i64) -> Code {
    call_on(handle, |endpoint| {
        library().endpoints.retain(|open| !ptr::eq(&**open, endpoint));
        let forced = mode == FORCE || timeout < 0;
        let limit = if forced { Some(Default::default()) } else { crate::connect::limit(timeout) };
        Ok(if endpoint.close(limit) || forced { Code::OK } else { Code::CLOSE_TIMEOUT })
    })
}

/// `psm2_epinfo_t`.
#[repr(C)]
struct Information {
    endpoint: *const Endpoint,
    id: u64,
    uuid: Uuid,
    job_key: u16,
    uuid_text: [c_char; 64],
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_ep_query(count: Option<&mut c_int>, list: *mut Information) -> Code {
    call(None, || {
        started()?;
        let count = count.filter(|count| **count > 0);
        let count = count.ok_or_else(|| bad("psm2_ep_query was given room for no endpoint"))?;
        // SAFETY: the header's contract.
        let list = unsafe { room(list, *count, "array_of_epinfo") }?;
        *count = 0;
        for (entry, endpoint) in list.iter_mut().zip(endpoints()?) {
            let (id, uuid) = (endpoint.id, endpoint.uuid);
            let endpoint = Arc::as_ptr(&endpoint);
            entry.write(Information { endpoint, id, uuid, job_key: 0, uuid_text: spell(uuid) });
            *count += 1;
        }
        Ok(Code::OK)
    })
}

fn spell(uuid: Uuid) -> [c_char; 64] {
    let mut text = format!("{:032x}", u128::from_be_bytes(uuid));
    [8, 13, 18, 23].into_iter().for_each(|at| text.insert(at, '-'));
    std::array::from_fn(|at| text.as_bytes().get(at).map_or(0, |&byte| byte as c_char))
}
