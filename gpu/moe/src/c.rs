//! The C API of `include/halyard/moe.h`.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use halyard_ffi::arguments::{Out, read_sized, required};
use halyard_ffi::handles::{Handle, Handles};
use halyard_ffi::status::{self, Result, Status, call, invalid};

use crate::{Buffer, Combine, Dispatch, Pending, Shape, Stream};

static BUFFERS: Handles<Mutex<Buffer>> = Handles::new("buffer");

fn with(buffer: Handle, body: impl FnOnce(&mut Buffer) -> Result<()>) -> Status {
    call(|| {
        // SAFETY: the header forbids closing it while another thread is in a call on it.
        let buffer = unsafe { BUFFERS.get(buffer) }?;
        body(&mut buffer.lock().unwrap_or_else(PoisonError::into_inner))
    })
}

fn give<T>(out: Out<'_, T>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}

fn index(rank: c_int) -> Result<usize> {
    rank.try_into().map_err(|_| invalid(format_args!("{rank} is no rank, nor a number of them")))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_moe_last_error() -> *const c_char {
    status::last_error()
}

#[unsafe(no_mangle)]
extern "C" fn halyard_moe_sizes(
    shape: Shape,
    ranks: c_int,
    buffer_bytes: Out<'_, usize>,
    routing_bytes: Out<'_, usize>,
) -> Status {
    call(|| {
        give(buffer_bytes, shape.buffer_bytes(index(ranks)?)?);
        give(routing_bytes, shape.routing_bytes()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_moe_open(
    options: *const c_void,
    shape: Option<&Shape>,
    bytes: usize,
    buffer: Out<'_, Handle>,
) -> Status {
    call(|| {
        let buffer = required(buffer, "buffer")?;
        // SAFETY: the header's contract.
        let communicator = unsafe { halyard_device::open_from_c(options, crate::builder()) }?;
        let least = shape.map_or(Ok(0), |shape| shape.buffer_bytes(communicator.ranks()))?;
        buffer.write(BUFFERS.insert(Mutex::new(Buffer::new(communicator, bytes.max(least))?))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_moe_close(buffer: Handle) -> Status {
    call(|| {
        let buffer = BUFFERS.remove(buffer)?.into_inner();
        Ok(buffer.unwrap_or_else(PoisonError::into_inner).close()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_moe_identify(
    buffer: Handle,
    rank: Out<'_, c_int>,
    ranks: Out<'_, c_int>,
    gpu: Out<'_, c_int>,
) -> Status {
    with(buffer, |buffer| {
        give(rank, buffer.rank() as c_int);
        give(ranks, buffer.ranks() as c_int);
        give(gpu, buffer.gpu().map_or(-1, |gpu| gpu as c_int));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_moe_route(buffer: Handle, rank: c_int, route: Out<'_, u32>) -> Status {
    with(buffer, |buffer| {
        let unknown = || invalid(format_args!("there is no rank {rank} of {}", buffer.ranks()));
        required(route, "route")?.write(buffer.route(index(rank)?).ok_or_else(unknown)? as u32);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_moe_dispatch(
    buffer: Handle,
    arguments: *const Dispatch,
    stream: Stream,
    pending: Out<'_, u64>,
) -> Status {
    // SAFETY: the header's contract.
    with(buffer, |buffer| unsafe {
        let dispatch = read_sized(arguments, "arguments")?;
        let Some(pending) = pending else { return Ok(buffer.dispatch(&dispatch, stream)?) };
        pending.write(buffer.start_dispatch(&dispatch, stream)?.0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_moe_outputs(
    buffer: Handle,
    shape: Shape,
    stream: Stream,
    outputs: Out<'_, *mut c_void>,
) -> Status {
    with(buffer, |buffer| {
        // SAFETY: the header's contract.
        required(outputs, "outputs")?.write(unsafe { buffer.outputs(shape, stream) }?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_moe_combine(
    buffer: Handle,
    arguments: *const Combine,
    stream: Stream,
    pending: Out<'_, u64>,
) -> Status {
    // SAFETY: the header's contract.
    with(buffer, |buffer| unsafe {
        let combine = read_sized(arguments, "arguments")?;
        let Some(pending) = pending else { return Ok(buffer.combine(&combine, stream)?) };
        pending.write(buffer.start_combine(&combine, stream)?.0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_moe_receive(buffer: Handle, pending: u64, stream: Stream) -> Status {
    // SAFETY: the header's contract.
    with(buffer, |buffer| Ok(unsafe { buffer.receive(Pending(pending), stream) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_moe_mask(
    buffer: Handle,
    rank: c_int,
    masked: c_int,
    stream: Stream,
) -> Status {
    with(buffer, |buffer| {
        let rank = (rank != -1).then(|| index(rank)).transpose()?;
        // SAFETY: the header's contract.
        Ok(unsafe { buffer.mask(rank, masked != 0, stream) }?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_moe_read_masks(buffer: Handle, masks: *mut i32, on: Stream) -> Status {
    // SAFETY: the header's contract.
    with(buffer, |buffer| Ok(unsafe { buffer.read_masks(masks, on) }?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_moe_set_timeout(buffer: Handle, nanoseconds: i64) -> Status {
    let timeout = nanoseconds.try_into().map_or(Duration::MAX, Duration::from_nanos);
    with(buffer, |buffer| Ok(buffer.set_timeout(timeout)?))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_moe_check(buffer: Handle, rank: Out<'_, c_int>) -> Status {
    with(buffer, |buffer| {
        let checked = buffer.check();
        let fault = buffer.fault().filter(|_| checked.is_err());
        give(rank, fault.and_then(|fault| fault.rank()).map_or(-1, |rank| rank as c_int));
        Ok(checked?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_moe_clear_fault(buffer: Handle) -> Status {
    with(buffer, |buffer| {
        buffer.clear_fault();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_moe_reset(buffer: Handle) -> Status {
    with(buffer, |buffer| Ok(buffer.reset()?))
}
