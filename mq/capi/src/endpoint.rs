//! Opening and closing endpoints, and the calls on an endpoint as a whole.

use std::ffi::{c_char, c_int};
use std::os::fd::AsRawFd;

use halyard::{Builder, Endpoint, ErrorKind, SharedEndpoint};
use halyard_ffi::arguments::{Out, Timeout, flag, read_optional, read_text, required, write_text};
use halyard_ffi::handles::{Handle, Handles};
use halyard_ffi::status::{Result, Status, call, failure, invalid};

use crate::active::is_in_handler_of;
use crate::stream::has_streams;

/// `HALYARD_THREAD_SAFE`.
const THREAD_SAFE: u64 = 1;

static ENDPOINTS: Handles<SharedEndpoint> = Handles::new("endpoint");

/// The endpoint that a caller passes.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct EndpointHandle(Handle);

impl EndpointHandle {
    /// Runs the body of an exported function on the endpoint.
    #[inline(always)]
    pub fn call(self, body: impl FnOnce(&SharedEndpoint) -> Result<()>) -> Status {
        // SAFETY: only C makes these handles. The header forbids it to close an endpoint that
        // another thread is in, and `halyard_close` refuses this thread's handlers.
        call(|| body(unsafe { ENDPOINTS.get(self.0) }?))
    }
}

/// `halyard_options`.
#[repr(C)]
struct Options {
    size: usize,
    settings: *const *const c_char,
    flags: u64,
}

/// # Safety
/// `settings` is null, or lists C strings and then a null.
unsafe fn builder(mut settings: *const *const c_char) -> Result<Builder> {
    let mut builder = Endpoint::builder();
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(&setting) = settings.as_ref().filter(|setting| !setting.is_null()) {
            let setting = read_text(setting, "settings")?;
            let (name, value) = setting.split_once('=').ok_or_else(|| {
                failure(ErrorKind::Setting, format_args!("{setting:?} is not NAME=value"))
            })?;
            builder = builder.set(name, value);
            settings = settings.add(1);
        }
    }
    Ok(builder)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_open(options: *const Options, endpoint: Out<'_, Handle>) -> Status {
    // SAFETY: the header's contract, by which threads take turns unless the flag is set.
    call(|| unsafe {
        let endpoint = required(endpoint, "endpoint")?;
        let Options { settings, flags, .. } = read_optional(options, "options")?;
        let opened = match flag(flags, THREAD_SAFE)? {
            true => builder(settings)?.open_shared(),
            false => builder(settings)?.open_serialized(),
        };
        endpoint.write(ENDPOINTS.insert(opened?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_close(endpoint: EndpointHandle) -> Status {
    call(|| {
        // SAFETY: the reference is gone before the removal.
        if is_in_handler_of(unsafe { ENDPOINTS.get(endpoint.0) }?) {
            return Err(invalid("a handler cannot close its own endpoint"));
        }
        if has_streams(endpoint) {
            return Err(invalid("close an endpoint's streams before it"));
        }
        Ok(ENDPOINTS.remove(endpoint.0)?.close()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_progress(endpoint: EndpointHandle) -> Status {
    endpoint.call(|endpoint| {
        endpoint.progress();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_flush(endpoint: EndpointHandle, timeout: Timeout) -> Status {
    endpoint.call(|endpoint| Ok(endpoint.flush(timeout)?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_descriptor(endpoint: EndpointHandle, descriptor: Out<'_, c_int>) -> Status {
    endpoint.call(|endpoint| {
        required(descriptor, "descriptor")?.write(endpoint.as_raw_fd());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_arm(endpoint: EndpointHandle) -> Status {
    endpoint.call(|endpoint| endpoint.arm().then_some(()).ok_or(Status::Busy.into()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_statistic(
    endpoint: EndpointHandle,
    name: *const c_char,
    value: Out<'_, u64>,
) -> Status {
    endpoint.call(|endpoint| {
        // SAFETY: the header's contract.
        let name = unsafe { read_text(name, "name") }?;
        required(value, "value")?.write(endpoint.statistics().get(name));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_statistics(
    endpoint: EndpointHandle,
    text: *mut c_char,
    room: Option<&mut usize>,
) -> Status {
    // SAFETY: the header's contract.
    endpoint.call(|endpoint| unsafe { write_text(&endpoint.statistics().to_json(), text, room) })
}
