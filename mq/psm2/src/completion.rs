//! How a program learns that requests are complete, and gives them back.
//!
//! A request that failed has the error in its status, and raises it when it is tested or awaited.

use std::ffi::{c_int, c_void};

use halyard::raw::{MatchedQueue, RequestId};

use crate::abi::{FromRecord, Out, Status, Status2, UserRequest, given, null};
use crate::endpoint::{Endpoint, State};
use crate::error::{Code, Result, bad, call};
use crate::request::{Handle, Stage};

type Place<'a> = Option<&'a mut Option<Handle>>;

/// Gives a request back if it is complete. A test makes no progress, as in the real library.
#[inline(always)]
fn finish<S: FromRecord, const WAITS: bool>(place: Place<'_>, mut status: Out<'_, S>) -> Code {
    let Some(place) = place else { return null("request").raise(None) };
    let Some(handle) = *place else { return Code::OK };
    call(Some(handle.endpoint()), || {
        let mut state = handle.endpoint().shared.lock();
        let requests = &mut state.requests;
        if requests[handle].stage != Stage::Queued || requests[handle].cause.is_some() {
            drop(state);
            return finish_slowly(handle, place, status, WAITS);
        }
        requests.dequeue(handle);
        S::fill(&mut status, &requests[handle].user.0);
        *place = None;
        requests.recycle(handle);
        Ok(Code::OK)
    })
}

#[inline(never)]
fn finish_slowly<S: FromRecord>(
    handle: Handle,
    place: &mut Option<Handle>,
    mut status: Out<'_, S>,
    waits: bool,
) -> Result {
    let mut look = |state: &mut State| {
        match state.requests[handle].stage {
            Stage::Queued => state.requests.dequeue(handle),
            Stage::Dequeued => {}
            Stage::Pending => return None,
            _ => return Some(Err(bad("the request was freed, or still needs psm2_mq_imrecv"))),
        }
        S::fill(&mut status, &state.requests[handle].user.0);
        *place = None;
        Some(state.requests.release(handle).map_or(Ok(Code::OK), |cause| Err(cause.into())))
    };
    match waits {
        true => handle.endpoint().wait(look),
        false => look(&mut handle.endpoint().shared.lock()).unwrap_or(Ok(Code::INCOMPLETE)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_wait(request: Place<'_>, status: Out<'_, Status>) -> Code {
    finish::<_, true>(request, status)
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_wait2(request: Place<'_>, status: Out<'_, Status2>) -> Code {
    finish::<_, true>(request, status)
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_test(request: Place<'_>, status: Out<'_, Status>) -> Code {
    finish::<_, false>(request, status)
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_test2(request: Place<'_>, status: Out<'_, Status2>) -> Code {
    finish::<_, false>(request, status)
}

/// The oldest completed request, after `inspect` has seen it. With none, it makes progress once.
#[inline(always)]
fn oldest(endpoint: &Endpoint, mut inspect: impl FnMut(&mut State, Handle)) -> Option<Handle> {
    let mut look = |state: &mut State| state.requests.oldest().inspect(|&it| inspect(state, it));
    let at_once = look(&mut endpoint.shared.lock());
    at_once.or_else(|| endpoint.poll(look))
}

#[inline(always)]
fn peek(
    queue: Option<&Endpoint>,
    request: Out<'_, Option<Handle>>,
    inspect: impl FnMut(&mut State, Handle),
) -> Code {
    call(
        queue,
        #[inline(always)]
        || {
            let (endpoint, request) = (given(queue, "mq")?, given(request, "req")?);
            Ok(request.write(oldest(endpoint, inspect)).map_or(Code::INCOMPLETE, |_| Code::OK))
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_ipeek(
    queue: Option<&Endpoint>,
    request: Out<'_, Option<Handle>>,
    mut status: Out<'_, Status>,
) -> Code {
    peek(queue, request, |state, it| Status::fill(&mut status, &state.requests[it].user.0))
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_ipeek2(
    queue: Option<&Endpoint>,
    request: Out<'_, Option<Handle>>,
    mut status: Out<'_, Status2>,
) -> Code {
    peek(queue, request, |state, it| Status2::fill(&mut status, &state.requests[it].user.0))
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_ipeek_dequeue(
    queue: Option<&Endpoint>,
    request: Out<'_, Option<Handle>>,
) -> Code {
    peek(queue, request, |state, handle| state.requests.dequeue(handle))
}

fn free(handle: Handle) -> Result {
    let mut state = handle.endpoint().shared.lock();
    if state.requests[handle].stage != Stage::Dequeued {
        return Err(bad("psm2_mq_req_free takes a request from psm2_mq_ipeek_dequeue, once"));
    }
    if let Some(cause) = state.requests.release(handle) {
        halyard_config::error!("PSM2: {cause}");
    }
    Ok(Code::OK)
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_req_free(queue: Option<&Endpoint>, request: Option<Handle>) -> Code {
    call(queue, || request.map_or(Ok(Code::OK), free))
}

/// `copy` answers 0 to leave its entry empty, 1 to go on, more to stop, and less for an error.
#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_mq_ipeek_dequeue_multi(
    queue: Option<&Endpoint>,
    statuses: *mut c_void,
    copy: Option<unsafe extern "C" fn(*mut UserRequest, *mut c_void, c_int) -> c_int>,
    count: Option<&mut c_int>,
) -> Code {
    call(queue, || {
        let (endpoint, copy) = (given(queue, "mq")?, given(copy, "status_copy")?);
        let count = given(count, "count")?;
        let room = std::mem::take(count);
        while *count < room {
            let Some(handle) = oldest(endpoint, |state, it| state.requests.dequeue(it)) else {
                return Ok(Code::INCOMPLETE);
            };
            // SAFETY: the header's contract. Nothing else touches a dequeued request.
            let answer = unsafe { copy(handle.user(), statuses, *count) };
            free(handle)?;
            if answer < 0 {
                *count = answer;
                return Ok(Code::INTERNAL);
            }
            *count += answer.min(1);
            if answer > 1 {
                break;
            }
        }
        Ok(Code::OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn psm2_mq_cancel(request: Option<&Option<Handle>>) -> Code {
    let Some(&Some(handle)) = request else { return Code::INCOMPLETE };
    call(Some(handle.endpoint()), || {
        let mut state = handle.endpoint().shared.lock();
        state.collect();
        let request = &mut state.requests[handle];
        let cancelled = match request.stage {
            _ if !request.receives => return Err(bad("PSM2 cannot cancel a send")),
            Stage::Pending => {
                let id = RequestId(request.id);
                state.engine.cancel(id);
                state.collect();
                state.requests[handle].stage == Stage::Queued
            }
            // Programs cancel their standing receives as they end, when the source may have gone.
            Stage::Queued if request.cause.take().is_some() => {
                request.user.0.code = Code::OK;
                true
            }
            _ => false,
        };
        Ok(if cancelled { Code::OK } else { Code::INCOMPLETE })
    })
}
