//! Sends and receives in the order of a CUDA stream.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use halyard::raw::StreamQueue;
use halyard::{Peer, SharedEndpoint};
use halyard_ffi::arguments::{Out, Timeout, required, span};
use halyard_ffi::handles::{Handle, Handles};
use halyard_ffi::status::{Result, Status, call};

use crate::endpoint::EndpointHandle;
use crate::message::{CSelector, CTag, read_selector};

static STREAMS: Handles<(UnsafeCell<StreamQueue>, Use)> = Handles::new("stream");

/// Keeps its endpoint from being closed.
struct Use(EndpointHandle);

fn used() -> MutexGuard<'static, Vec<EndpointHandle>> {
    static USED: Mutex<Vec<EndpointHandle>> = Mutex::new(Vec::new());
    USED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut used = used();
        used.iter().position(|&endpoint| endpoint == self.0).map(|index| used.swap_remove(index));
    }
}

/// Whether a stream is open on `endpoint`.
pub fn has_streams(endpoint: EndpointHandle) -> bool {
    used().contains(&endpoint)
}

/// Runs the body of an exported function on the stream.
fn on(stream: Handle, body: impl FnOnce(&mut StreamQueue) -> Result<()>) -> Status {
    // SAFETY: only C makes these handles, and the header gives a stream to one thread at a time.
    call(|| body(unsafe { &mut *STREAMS.get(stream)?.0.get() }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_stream_open(
    handle: EndpointHandle,
    cuda_stream: *mut c_void,
    stream: Out<'_, Handle>,
) -> Status {
    handle.call(|endpoint| {
        let stream = required(stream, "stream")?;
        // SAFETY: the header's contract, and the endpoint stays open until the queue is gone.
        let queue = unsafe {
            StreamQueue::new::<&SharedEndpoint>(&*std::ptr::from_ref(endpoint), cuda_stream)
        }?;
        used().push(handle);
        stream.write(STREAMS.insert((queue.into(), Use(handle)))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn halyard_stream_close(stream: Handle) -> Status {
    call(|| STREAMS.remove(stream).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn halyard_stream_finish(stream: Handle, timeout: Timeout) -> Status {
    on(stream, |queue| Ok(queue.finish(timeout)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_stream_send(
    stream: Handle,
    peer: u32,
    tag: CTag,
    buffer: *const c_void,
    length: usize,
) -> Status {
    on(stream, |queue| {
        // SAFETY: the header's contract.
        Ok(unsafe { queue.send(Peer::from_number(peer), tag, span(buffer, length)?) }?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_stream_receive(
    stream: Handle,
    selector: *const CSelector,
    buffer: *mut c_void,
    room: usize,
) -> Status {
    // SAFETY: the header's contract.
    on(stream, |queue| Ok(unsafe { queue.receive(read_selector(selector)?, span(buffer, room)?) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn halyard_stream_exchange(
    stream: Handle,
    peer: u32,
    tag: CTag,
    sent: *const c_void,
    length: usize,
    selector: *const CSelector,
    received: *mut c_void,
    room: usize,
) -> Status {
    // SAFETY: the header's contract.
    on(stream, |queue| unsafe {
        let send = (Peer::from_number(peer), tag, span(sent, length)?);
        Ok(queue.exchange(send, (read_selector(selector)?, span(received, room)?))?)
    })
}
