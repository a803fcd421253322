//! Options, and the matched queue's own few calls.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use halyard_config::{log, psm2};

use crate::abi::{Counters, Out, array, given};
use crate::active::{MAX_ARGUMENTS, MAX_BYTES, MAX_HANDLERS};
use crate::endpoint::Endpoint;
use crate::error::{Code, Result, bad, call, failure};
use crate::library::call_on;
use crate::remote::Remote;

const CORE: c_int = 0;
const QUEUE: c_int = 1;
const ACTIVE: c_int = 2;
const FABRIC: c_int = 3;

const TRACE_MASK: c_int = 0x101;
const REMOTE_CONTEXT: c_int = 0x102;
const SERVICE_LEVEL: c_int = 0x201;
const REMOTE_SERVICE_LEVEL: c_int = 0x202;
const NETWORK_THRESHOLD: c_int = 0x301;
const SHM_THRESHOLD: c_int = 0x302;
/// The header says that it has no effect.
const BUFFER_MEGABYTES: c_int = 0x303;
const ACTIVE_BYTES: c_int = 0x401;
const ACTIVE_ARGUMENTS: c_int = 0x402;
const ACTIVE_HANDLERS: c_int = 0x403;

/// The program's variable, which is to be read if it `sets` the option, and else written.
struct Access<'a> {
    sets: bool,
    value: *mut c_void,
    length: &'a mut u64,
}

impl Access<'_> {
    fn check<T>(&mut self) -> Result<()> {
        let (length, needed) = (*self.length, size_of::<T>() as u64);
        if length < needed {
            *self.length = needed;
            return Err(bad(format_args!("the option takes {needed} bytes, and has {length}")));
        }
        Ok(())
    }

    /// Gives the program the `current` value, or gives us the new one.
    fn exchange<T>(mut self, current: T) -> Result<Option<T>> {
        self.check::<T>()?;
        let value = given(NonNull::new(self.value), "optval")?.cast::<T>();
        // SAFETY: the headers' contract, and the length has been checked.
        unsafe {
            if self.sets {
                return Ok(Some(value.read_unaligned()));
            }
            value.write_unaligned(current);
        }
        Ok(None)
    }

    /// An option that may be set only to what it is.
    fn fixed<T: Copy + PartialEq>(self, current: T, advice: &str) -> Result {
        match self.exchange(current)? {
            Some(new) if new != current => Err(failure(Code::READ_ONLY, advice)),
            _ => Ok(Code::OK),
        }
    }
}

fn queue_option(endpoint: &Endpoint, option: c_int, access: Access<'_>) -> Result {
    let mut state = endpoint.shared.lock();
    let settings = state.engine.settings();
    let (local, usual) = match option {
        NETWORK_THRESHOLD => (false, settings.tcp_eager_limit),
        SHM_THRESHOLD => (true, settings.shm_eager_limit),
        BUFFER_MEGABYTES => return Ok(Code::OK),
        _ => return Err(bad(format_args!("the matched queue has no option {option:#x}"))),
    };
    let current = state.remotes.thresholds[usize::from(local)].unwrap_or(usual as u32);
    if let Some(threshold) = access.exchange(current)? {
        state.set_threshold(local, threshold);
    }
    Ok(Code::OK)
}

/// # Safety
/// The object is null, or of the type that the header gives for the option.
unsafe fn option(
    component: c_int,
    object: *const c_void,
    option: c_int,
    mut access: Access<'_>,
) -> Result {
    static MASK: AtomicU32 = AtomicU32::new(1);
    // SAFETY: the caller's promise.
    let endpoint = || given(unsafe { object.cast::<Endpoint>().as_ref() }, "component_obj");
    // SAFETY: as above.
    let remote = || given(unsafe { object.cast::<Remote>().as_ref() }, "component_obj");
    let service_level = |endpoint: &Endpoint, access: Access<'_>| {
        let level = endpoint.shared.lock().engine.settings().rdma_service_level as u8;
        access.fixed(
            level,
            "an open endpoint's service level is fixed; set HALYARD_RDMA_SERVICE_LEVEL",
        )
    };
    let limit = "the limits of active messages are fixed";
    match (component, option) {
        (CORE, TRACE_MASK) => {
            if let Some(mask) = access.exchange(MASK.load(Relaxed))? {
                MASK.store(mask, Relaxed);
                log::set_level(psm2::log_level(mask as usize));
            }
        }
        // Here the pointer is itself the new value.
        (CORE, REMOTE_CONTEXT) if access.sets => {
            access.check::<usize>()?;
            remote()?.context.store(access.value, Release);
        }
        (CORE, REMOTE_CONTEXT) => _ = access.exchange(remote()?.context.load(Acquire))?,
        (QUEUE, _) => return queue_option(endpoint()?, option, access),
        (ACTIVE, ACTIVE_BYTES) => return access.fixed(MAX_BYTES, limit),
        (ACTIVE, ACTIVE_ARGUMENTS) => return access.fixed(MAX_ARGUMENTS, limit),
        (ACTIVE, ACTIVE_HANDLERS) => return access.fixed(MAX_HANDLERS, limit),
        (FABRIC, SERVICE_LEVEL) => return service_level(endpoint()?, access),
        (FABRIC, REMOTE_SERVICE_LEVEL) => return service_level(remote()?.endpoint(), access),
        _ => return Err(bad(format_args!("component {component} has no option {option:#x}"))),
    }
    Ok(Code::OK)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_setopt(
    component: c_int,
    object: *const c_void,
    name: c_int,
    value: *mut c_void,
    mut length: u64,
) -> Code {
    let access = Access { sets: true, value, length: &mut length };
    // SAFETY: the header's contract.
    call(None, || unsafe { option(component, object, name, access) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_getopt(
    component: c_int,
    object: *const c_void,
    name: c_int,
    value: *mut c_void,
    length: Option<&mut u64>,
) -> Code {
    call(None, || {
        let access = Access { sets: false, value, length: given(length, "optlen")? };
        // SAFETY: the header's contract.
        unsafe { option(component, object, name, access) }
    })
}

/// The queue's own calls take no length: each of its options has 32 bits.
const QUEUE_OPTION_BYTES: u64 = 4;

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_setopt(queue: *const c_void, name: c_int, value: *mut c_void) -> Code {
    // SAFETY: the header's contract.
    unsafe { psm2_setopt(QUEUE, queue, name, value, QUEUE_OPTION_BYTES) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_getopt(queue: *const c_void, name: c_int, value: *mut c_void) -> Code {
    // SAFETY: the header's contract.
    unsafe { psm2_getopt(QUEUE, queue, name, value, Some(&mut { QUEUE_OPTION_BYTES })) }
}

/// `struct psm2_optkey`.
#[repr(C)]
struct Choice {
    option: c_int,
    value: *mut c_void,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_init(
    handle: *const Endpoint,
    _order_mask: u64,
    choices: *const Choice,
    count: c_int,
    queue: Out<'_, *const Endpoint>,
) -> Code {
    if handle.is_null() {
        return Code::PARAMETER;
    }
    call_on(handle, |endpoint| {
        // SAFETY: the header's contract.
        for &Choice { option, value } in unsafe { array(choices, count, "opts") }? {
            let length = &mut { QUEUE_OPTION_BYTES };
            queue_option(endpoint, option, Access { sets: true, value, length })?;
        }
        given(queue, "mq")?.write(endpoint);
        Ok(Code::OK)
    })
}

/// The queue lasts until its endpoint closes.
#[unsafe(no_mangle)]
extern "C" fn psm2_mq_finalize(queue: *const Endpoint) -> Code {
    call_on(queue, |_| Ok(Code::OK))
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_get_stats(queue: *const Endpoint, counters: Out<'_, Counters>) {
    call_on(queue, |endpoint| {
        let counters = given(counters, "stats")?.write(endpoint.shared.lock().counters);
        // To spare the message path, every receive was counted as posted, and no send as eager.
        counters.posted -= counters.unexpected;
        counters.posted_bytes -= counters.unexpected_bytes;
        counters.eager = counters.sent - counters.rendezvous;
        (counters.buffers, counters.buffer_bytes) =
            (counters.unexpected, counters.unexpected_bytes);
        Ok(Code::OK)
    });
}
