//! Sends, receives and probes. Each has a form for 64-bit tags, and one for 96 bits and a source.
//!
//! A buffer's kind is left unstated, so the engine takes GPU memory too. Each export has its own
//! [`call`], since a closure that several shared would not be inlined.

use std::ffi::{c_int, c_void};
use std::ptr;

use halyard::raw::{MatchedQueue, RequestId, SendMode, Span};
use halyard::{Claim, Peer, Selector, Tag};

use crate::abi::{FromRecord, Out, Record, Status, Status2, Tag96, given};
use crate::endpoint::{Endpoint, State};
use crate::error::{Code, Result, bad, call};
use crate::remote::Remote;
use crate::request::{Handle, Stage};

/// `PSM2_MQ_FLAG_SENDSYNC`.
const SYNCHRONOUS: u32 = 1;

type Queue<'a> = Option<&'a Endpoint>;

/// The record of an operation on a buffer, which must stay valid until it completes.
#[inline(always)]
fn lend(buffer: *const u8, capacity: u32, context: *mut c_void) -> Record {
    Record { buffer, capacity, received: capacity, context, ..Record::default() }
}

#[inline(always)]
fn span(record: &Record) -> Span {
    Span::new(record.buffer, record.capacity as usize)
}

/// Sends. With no place for a request, it returns when the buffer is free again.
#[inline(always)]
unsafe fn send(
    queue: Queue<'_>,
    remote: Option<&Remote>,
    flags: u32,
    tag: Option<Tag96>,
    lent: Record,
    request: Option<Out<'_, Handle>>,
) -> Result {
    let (endpoint, remote) = (given(queue, "mq")?, given(remote, "dest")?);
    let request = request.map(|request| given(request, "req")).transpose()?;
    let (peer, tag) = (remote.peer, Tag::from(given(tag, "stag")?));
    let record = Record { remote, tag: tag.into(), length: lent.capacity, ..lent };
    let mut state = endpoint.shared.lock();
    state.counters.sent += 1;
    state.counters.sent_locally += u64::from(remote.local);
    if flags & SYNCHRONOUS != 0
        // SAFETY: the header's contract.
        || !unsafe { state.engine.send_at_once(peer, tag, span(&lent)) }
    {
        let stage = if request.is_some() { Stage::Pending } else { Stage::Blocking };
        let handle = state.requests.take(stage, false, record);
        // SAFETY: as above.
        unsafe { state.send_in_turn(handle, peer, flags) }?;
        let Some(request) = request else {
            drop(state);
            return await_send(handle);
        };
        // Under the lock, or another thread could end the request and reuse its place first.
        request.write(handle);
        return Ok(Code::OK);
    }
    state.counters.eager_bytes += u64::from(lent.capacity);
    if let Some(request) = request {
        let handle = *request.write(state.requests.take(Stage::Queued, false, record));
        state.requests.enqueue(handle);
    }
    Ok(Code::OK)
}

#[inline(never)]
fn await_send(handle: Handle) -> Result {
    let ended = |state: &mut State| {
        (state.requests[handle].stage == Stage::Dequeued).then(|| state.requests.release(handle))
    };
    let at_once = ended(&mut handle.endpoint().shared.lock());
    let cause = at_once.unwrap_or_else(|| handle.endpoint().wait(ended));
    cause.map_or(Ok(Code::OK), |cause| Err(cause.into()))
}

impl State {
    /// # Safety
    /// The request's buffer stays readable until it completes.
    #[inline(never)]
    unsafe fn send_in_turn(&mut self, handle: Handle, peer: Peer, flags: u32) -> Result<()> {
        let record = &self.requests[handle].user.0;
        let (span, tag) = (span(record), record.tag.into());
        let synchronous = flags & SYNCHRONOUS != 0;
        if synchronous || self.engine.eager_limit(peer).is_some_and(|limit| span.len() > limit) {
            self.counters.rendezvous += 1;
            self.counters.rendezvous_bytes += span.len() as u64;
        } else {
            self.counters.eager_bytes += span.len() as u64;
        }
        let mode = if synchronous { SendMode::Synchronous } else { SendMode::Standard };
        // SAFETY: the caller's promise.
        match unsafe { self.engine.send(peer, tag, span.into(), mode, handle.context()) } {
            Ok(Some(_)) => {}
            Ok(None) => self.requests.complete(handle),
            Err(error) => {
                self.requests.release(handle);
                return Err(error.into());
            }
        }
        self.collect();
        Ok(())
    }

    /// Notes what became of a receive that was just posted. Its failure shows when it is tested.
    #[inline(always)]
    fn note_posted(&mut self, handle: Handle, posted: halyard::Result<RequestId>) {
        match posted {
            Ok(id) => self.requests[handle].id = id.0,
            Err(error) => return self.requests.fail(handle, error),
        }
        if self.collect_one() {
            self.note_early_end(handle);
        }
    }

    #[inline(never)]
    fn note_early_end(&mut self, handle: Handle) {
        self.collect();
        let request = &self.requests[handle];
        if request.stage == Stage::Queued && request.cause.is_none() {
            self.counters.unexpected += 1;
            self.counters.unexpected_bytes += u64::from(request.user.0.received);
        }
    }
}

/// Which messages a receive or probe accepts: a source, a tag, and the bits of it that count.
#[derive(Clone, Copy)]
struct Wanted<'a>(Option<&'a Remote>, Option<&'a Tag96>, Option<&'a Tag96>);

impl Wanted<'_> {
    #[inline(always)]
    fn selector(self) -> Result<(Selector, Tag)> {
        let (tag, counting) = (*given(self.1, "rtag")?, *given(self.2, "rtagsel")?);
        let selector = Selector::tag(tag).ignoring(Tag::wide(!counting.low, !counting.high));
        Ok((selector.from(self.0.map(|remote| remote.peer)), counting.into()))
    }
}

#[inline(always)]
unsafe fn receive(
    queue: Queue<'_>,
    wanted: Wanted<'_>,
    lent: Record,
    request: Out<'_, Handle>,
) -> Result {
    let (request, (selector, counting)) = (given(request, "req")?, wanted.selector()?);
    let remote = wanted.0.map_or(ptr::null(), ptr::from_ref);
    let record = Record { remote, tag: selector.tag.into(), selector: counting.into(), ..lent };
    let mut state = given(queue, "mq")?.shared.lock();
    let handle = *request.write(state.requests.take(Stage::Pending, true, record));
    // SAFETY: the header's contract.
    let posted = unsafe { state.engine.receive(selector, span(&lent).into(), handle.context()) };
    state.note_posted(handle, posted);
    Ok(Code::OK)
}

/// With a place for a request, it takes the message out of matching.
fn probe<S: FromRecord>(
    queue: Queue<'_>,
    wanted: Wanted<'_>,
    request: Option<Out<'_, Option<Handle>>>,
    mut status: Out<'_, S>,
) -> Code {
    call(queue, || {
        let (endpoint, (selector, _)) = (given(queue, "mq")?, wanted.selector()?);
        let request = request.map(|request| given(request, "req")).transpose()?;
        let mut request = request.map(|request| request.write(None));
        let mut look = |state: &mut State| -> Result<Option<Code>> {
            let found = match request {
                Some(_) => state.engine.claim(selector)?,
                None => state.engine.probe(selector)?.map(|envelope| (Claim(0), envelope)),
            };
            let Some((claim, envelope)) = found else { return Ok(None) };
            let (remote, length) = (state.remote(envelope.peer), envelope.length as u32);
            let tag = envelope.tag.into();
            let record = Record { remote, tag, length, received: length, ..Record::default() };
            S::fill(&mut status, &record);
            if let Some(request) = &mut request {
                let handle = *request.insert(state.requests.take(Stage::Claimed, true, record));
                state.requests[handle].id = claim.0;
            }
            Ok(Some(Code::OK))
        };
        let at_once = look(&mut endpoint.shared.lock()).transpose();
        let found = at_once.or_else(|| endpoint.poll(|state| look(state).transpose()));
        found.unwrap_or(Ok(Code::INCOMPLETE))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_send2(
    queue: Queue<'_>,
    remote: Option<&Remote>,
    flags: u32,
    tag: Option<&Tag96>,
    buffer: *const u8,
    length: u32,
) -> Code {
    // SAFETY: the header's contract.
    call(queue, || unsafe {
        send(queue, remote, flags, tag.copied(), lend(buffer, length, ptr::null_mut()), None)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_send(
    queue: Queue<'_>,
    remote: Option<&Remote>,
    flags: u32,
    tag: u64,
    buffer: *const u8,
    length: u32,
) -> Code {
    let tag = Some(Tag96::narrow(tag));
    // SAFETY: the header's contract.
    call(queue, || unsafe {
        send(queue, remote, flags, tag, lend(buffer, length, ptr::null_mut()), None)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_isend2(
    queue: Queue<'_>,
    remote: Option<&Remote>,
    flags: u32,
    tag: Option<&Tag96>,
    buffer: *const u8,
    length: u32,
    context: *mut c_void,
    request: Out<'_, Handle>,
) -> Code {
    // SAFETY: the header's contract.
    call(queue, || unsafe {
        send(queue, remote, flags, tag.copied(), lend(buffer, length, context), Some(request))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_isend(
    queue: Queue<'_>,
    remote: Option<&Remote>,
    flags: u32,
    tag: u64,
    buffer: *const u8,
    length: u32,
    context: *mut c_void,
    request: Out<'_, Handle>,
) -> Code {
    let tag = Some(Tag96::narrow(tag));
    // SAFETY: the header's contract.
    call(queue, || unsafe {
        send(queue, remote, flags, tag, lend(buffer, length, context), Some(request))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_irecv2(
    queue: Queue<'_>,
    source: Option<&Remote>,
    tag: Option<&Tag96>,
    counting: Option<&Tag96>,
    _flags: u32,
    buffer: *mut u8,
    capacity: u32,
    context: *mut c_void,
    request: Out<'_, Handle>,
) -> Code {
    // SAFETY: the header's contract.
    call(queue, || unsafe {
        receive(queue, Wanted(source, tag, counting), lend(buffer, capacity, context), request)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_irecv(
    queue: Queue<'_>,
    tag: u64,
    counting: u64,
    _flags: u32,
    buffer: *mut u8,
    capacity: u32,
    context: *mut c_void,
    request: Out<'_, Handle>,
) -> Code {
    let wanted = Wanted(None, Some(&Tag96::narrow(tag)), Some(&Tag96::narrow(counting)));
    // SAFETY: the header's contract.
    call(queue, || unsafe { receive(queue, wanted, lend(buffer, capacity, context), request) })
}

/// The form for handlers, which the real library runs under its lock. Ours hold none.
#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_fp_msg(
    _endpoint: Option<&Endpoint>,
    queue: Queue<'_>,
    remote: Option<&Remote>,
    tag: Option<&Tag96>,
    counting: Option<&Tag96>,
    flags: u32,
    buffer: *mut u8,
    length: u32,
    context: *mut c_void,
    operation: c_int,
    request: Out<'_, Handle>,
) -> Code {
    const SEND: c_int = 1;
    const RECEIVE: c_int = 2;
    // SAFETY: the header's contract.
    unsafe {
        match operation {
            SEND => psm2_mq_isend2(queue, remote, flags, tag, buffer, length, context, request),
            RECEIVE => {
                psm2_mq_irecv2(queue, remote, tag, counting, 0, buffer, length, context, request)
            }
            _ => Code::PARAMETER,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_imrecv(
    queue: Queue<'_>,
    _flags: u32,
    buffer: *mut u8,
    capacity: u32,
    context: *mut c_void,
    request: Option<&Option<Handle>>,
) -> Code {
    call(queue, || {
        let handle = given(request.copied().flatten(), "reqo")?;
        let mut state = handle.endpoint().shared.lock();
        let request = &mut state.requests[handle];
        if request.stage != Stage::Claimed {
            return Err(bad("psm2_mq_imrecv takes a request from a matched probe, once"));
        }
        let (claim, record) =
            (Claim(request.id), Record { buffer, capacity, context, ..request.user.0 });
        (request.stage, request.user.0) = (Stage::Pending, record);
        // SAFETY: the header's contract.
        let posted =
            unsafe { state.engine.receive_claimed(claim, span(&record).into(), handle.context()) };
        state.note_posted(handle, posted);
        Ok(Code::OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_iprobe(
    queue: Queue<'_>,
    tag: u64,
    counting: u64,
    status: Out<'_, Status>,
) -> Code {
    let (tag, counting) = (Tag96::narrow(tag), Tag96::narrow(counting));
    probe(queue, Wanted(None, Some(&tag), Some(&counting)), None, status)
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_iprobe2(
    queue: Queue<'_>,
    source: Option<&Remote>,
    tag: Option<&Tag96>,
    counting: Option<&Tag96>,
    status: Out<'_, Status2>,
) -> Code {
    probe(queue, Wanted(source, tag, counting), None, status)
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_improbe(
    queue: Queue<'_>,
    tag: u64,
    counting: u64,
    request: Out<'_, Option<Handle>>,
    status: Out<'_, Status>,
) -> Code {
    let (tag, counting) = (Tag96::narrow(tag), Tag96::narrow(counting));
    probe(queue, Wanted(None, Some(&tag), Some(&counting)), Some(request), status)
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_improbe2(
    queue: Queue<'_>,
    source: Option<&Remote>,
    tag: Option<&Tag96>,
    counting: Option<&Tag96>,
    request: Out<'_, Option<Handle>>,
    status: Out<'_, Status2>,
) -> Code {
    probe(queue, Wanted(source, tag, counting), Some(request), status)
}
