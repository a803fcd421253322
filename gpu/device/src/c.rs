//! The C API of `include/halyard/device.h`.

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use halyard::{Error, ErrorKind};
use halyard_ffi::arguments::{Out, read_optional, read_text, required};
use halyard_ffi::handles::{self, Handles};
use halyard_ffi::status::{self, Result, Status, call, invalid};

use crate::{Builder, Communicator, Fault, Handle, Placement, Team, Window};

static COMMUNICATORS: Handles<Communicator> = Handles::new("communicator");

type AllGather = unsafe extern "C" fn(*mut c_void, *const u8, *mut u8, usize) -> c_int;

#[repr(C)]
struct Options {
    size: usize,
    settings: *const *const c_char,
    all_gather: Option<AllGather>,
    argument: *mut c_void,
    rank: c_int,
    ranks: c_int,
    gpu: c_int,
    contexts: u32,
    signals: u32,
    counters: u32,
}

impl Options {
    /// # Safety
    /// The settings are as the header says.
    unsafe fn builder(&self, defaults: Builder) -> Result<Builder> {
        let mut builder = match self.gpu {
            -1 => defaults.cpu(),
            -2 => defaults.gpu_by_rank(),
            ordinal => defaults.gpu(count(ordinal, "gpu")?),
        };
        let or = |given: u32, default| if given == 0 { default } else { given as usize };
        builder.contexts = or(self.contexts, builder.contexts);
        builder.signals = or(self.signals, builder.signals);
        builder.counters = or(self.counters, builder.counters);
        let mut next = self.settings;
        // SAFETY: the list is null, or ends with a null.
        while let Some(&text) = unsafe { next.as_ref() }.filter(|text| !text.is_null()) {
            // SAFETY: each is a C string.
            let text = unsafe { read_text(text, "settings") }?;
            let (name, value) = text.split_once('=').ok_or_else(|| {
                status::failure(ErrorKind::Setting, format_args!("{text:?} is not NAME=value"))
            })?;
            (builder, next) = (builder.set(name, value), next.wrapping_add(1));
        }
        Ok(builder)
    }
}

fn count(value: c_int, name: &str) -> Result<usize> {
    value.try_into().map_err(|_| invalid(format_args!("`{name}` is {value}")))
}

fn with(communicator: handles::Handle, body: impl FnOnce(&Communicator) -> Result<()>) -> Status {
    // SAFETY: the header forbids closing it while another thread is in a call on it.
    call(|| body(unsafe { COMMUNICATORS.get(communicator) }?))
}

/// Runs a call that yields the argument `name`.
fn yielding<T>(
    communicator: handles::Handle,
    (out, name): (Out<'_, T>, &str),
    body: impl FnOnce(&Communicator) -> Result<T>,
) -> Status {
    with(communicator, |communicator| {
        required(out, name)?.write(body(communicator)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_last_error() -> *const c_char {
    status::last_error()
}

/// Opens a communicator for any of Halyard's C libraries.
///
/// # Safety
/// `options` is null, or a `halyard_device_options` as the header describes it.
pub unsafe fn open_from_c(options: *const c_void, defaults: Builder) -> Result<Communicator> {
    // SAFETY: the header's contract.
    let options = unsafe { read_optional(options.cast::<Options>(), "options") }?;
    // SAFETY: as above.
    let builder = unsafe { options.builder(defaults) }?;
    Ok(match options.all_gather {
        None => builder.join()?,
        Some(gather) => {
            let (rank, ranks) = (count(options.rank, "rank")?, count(options.ranks, "ranks")?);
            builder.open(rank, ranks, |mine| {
                let (bytes, mut all) = (mine.len(), vec![0; mine.len() * ranks]);
                // SAFETY: the header's contract, and `all` has room for every rank's bytes.
                match unsafe { gather(options.argument, mine.as_ptr(), all.as_mut_ptr(), bytes) } {
                    0 => Ok(all.chunks(bytes).map(Vec::from).collect()),
                    code => Err(Error::new(
                        ErrorKind::Unreachable,
                        format_args!("the caller's all-gather returned {code}"),
                    )),
                }
            })?
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_device_open(
    options: *const Options,
    communicator: Out<'_, handles::Handle>,
) -> Status {
    call(|| {
        let communicator = required(communicator, "communicator")?;
        // SAFETY: the header's contract.
        let opened = unsafe { open_from_c(options.cast(), Builder::default()) }?;
        communicator.write(COMMUNICATORS.insert(opened)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_close(communicator: handles::Handle) -> Status {
    call(|| Ok(COMMUNICATORS.remove(communicator)?.close()?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_get_handle(
    communicator: handles::Handle,
    handle: Out<'_, Handle>,
) -> Status {
    yielding(communicator, (handle, "handle"), |communicator| Ok(communicator.handle()))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_get_gpu(communicator: handles::Handle, gpu: Out<'_, c_int>) -> Status {
    yielding(communicator, (gpu, "gpu"), |it| Ok(it.gpu().map_or(-1, |gpu| gpu as c_int)))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_route(
    communicator: handles::Handle,
    rank: c_int,
    route: Out<'_, u32>,
) -> Status {
    yielding(communicator, (route, "route"), |communicator| {
        let route = communicator.route(count(rank, "rank")?).map(|route| route as u32);
        route.ok_or_else(|| invalid(format_args!("no rank {rank} of {}", communicator.ranks())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_team(
    communicator: handles::Handle,
    parent: Option<&Team>,
    first: c_int,
    stride: c_int,
    size: c_int,
    team: Out<'_, Team>,
) -> Status {
    let parent = parent.copied();
    yielding(communicator, (team, "team"), |communicator| {
        let parent = parent.unwrap_or(communicator.world());
        Ok(parent.strided(
            count(first, "first")?,
            count(stride, "stride")?,
            count(size, "size")?,
        )?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_barrier(communicator: handles::Handle) -> Status {
    with(communicator, |communicator| Ok(communicator.barrier()?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_allocate(
    communicator: handles::Handle,
    bytes: usize,
    placement: c_int,
    window: Out<'_, Window>,
) -> Status {
    yielding(communicator, (window, "window"), |communicator| match placement {
        0 => Ok(communicator.allocate(bytes, Placement::Gpu)?),
        1 => Ok(communicator.allocate(bytes, Placement::Host)?),
        _ => Err(invalid(format_args!("{placement} is no halyard_placement"))),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_device_register(
    communicator: handles::Handle,
    memory: *mut u8,
    bytes: usize,
    window: Out<'_, Window>,
) -> Status {
    // SAFETY: the header's contract.
    yielding(communicator, (window, "window"), |it| Ok(unsafe { it.register(memory, bytes) }?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_free(
    communicator: handles::Handle,
    window: Option<&Window>,
) -> Status {
    with(communicator, |communicator| Ok(communicator.free(*required(window, "window")?)?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_check(communicator: handles::Handle, out: Out<'_, Fault>) -> Status {
    with(communicator, |communicator| {
        let fault = communicator.fault();
        if let Some(out) = out {
            out.write(fault.unwrap_or_default());
        }
        match fault.map(|fault| (fault.status(), communicator.check())) {
            Some((crate::Status::Aborted, Err(error))) => {
                let mut failure = status::Failure::from(error);
                failure.status = Status::Cancelled;
                Err(failure)
            }
            Some((_, checked)) => Ok(checked?),
            None => Ok(()),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_abort(communicator: handles::Handle) -> Status {
    with(communicator, |communicator| Ok(communicator.abort()?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_recover(communicator: handles::Handle) -> Status {
    with(communicator, |communicator| Ok(communicator.recover()?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_device_set_timeout(communicator: handles::Handle, timeout: i64) -> Status {
    let timeout = u64::try_from(timeout).map_or(Duration::MAX, Duration::from_nanos);
    with(communicator, |communicator| Ok(communicator.set_timeout(timeout)?))
}
