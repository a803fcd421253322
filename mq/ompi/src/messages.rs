//! Sending, receiving, probing and progress. Each function's contract is in `component/engine.h`.

use std::ffi::c_int;

use halyard::raw::{Completion, Engine, MatchedQueue, RequestId, SendMode, Shared};
use halyard::{Claim, Result};

use crate::data::{Convertor, Data};
use crate::label::Label;
use crate::operation::{Ending, Pending};
use crate::process::with_engine;

/// Polls that a blocking call makes before the rest of Open MPI gets a turn.
const POLLS_PER_TURN: u32 = 32;

/// Ends the operation of `first`, and of each completion behind it. Says how many there were.
///
/// # Safety
/// The completion is this engine's.
#[inline(always)]
unsafe fn complete_all(shared: &Shared, first: Option<Completion>) -> c_int {
    let (mut next, mut count) = (first, 0);
    while let Some(completion) = next {
        // SAFETY: every context given to the engine is an operation's.
        unsafe { Pending::complete(completion) };
        count += 1;
        next = shared.lock().next_completion();
    }
    count
}

/// Starts an operation by `post`, which gives no request if it is done already.
///
/// # Safety
/// The engine is open, and the operation is new.
#[inline(always)]
unsafe fn start(operation: Pending, post: impl FnOnce(&mut Engine) -> Result<Option<RequestId>>) {
    // SAFETY: the caller's promise. While the lock is held, no other thread can end the operation.
    unsafe {
        with_engine(|shared| {
            let mut engine = shared.lock();
            match post(&mut engine) {
                Ok(Some(request)) => {
                    *operation.id() = request.0;
                    let first = engine.next_completion();
                    drop(engine);
                    complete_all(shared, first);
                }
                ended => {
                    drop(engine);
                    match ended {
                        Ok(_) => operation.end(Ending::Done),
                        Err(error) => operation.fail(error),
                    }
                }
            }
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_send_at_once(label: Label, data: Data) -> bool {
    // SAFETY: the header's contract.
    unsafe {
        with_engine(|shared| shared.lock().send_at_once(label.peer(), label.tag(), data.span()))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_send(
    label: Label,
    data: Data,
    convertor: Option<Convertor>,
    operation: Pending,
    synchronous: bool,
) {
    let mode = if synchronous { SendMode::Synchronous } else { SendMode::Standard };
    // SAFETY: the header's contract.
    unsafe {
        start(operation, |engine| {
            let buffer = data.buffer(convertor);
            engine.send(label.peer(), label.tag(), buffer, mode, operation.context())
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_receive(
    label: Label,
    data: Data,
    convertor: Option<Convertor>,
    operation: Pending,
) {
    // SAFETY: the header's contract.
    unsafe {
        start(operation, |engine| {
            engine.receive(label.selector(), data.buffer(convertor), operation.context()).map(Some)
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_receive_claimed(
    claim: Claim,
    data: Data,
    convertor: Option<Convertor>,
    operation: Pending,
) {
    // SAFETY: the header's contract.
    unsafe {
        start(operation, |engine| {
            engine.receive_claimed(claim, data.buffer(convertor), operation.context()).map(Some)
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_probe(label: Label, claim: Option<&mut Claim>, operation: Pending) {
    // SAFETY: the header's contract.
    unsafe {
        with_engine(|shared| {
            let found = match claim {
                None => shared.lock().probe(label.selector()),
                Some(claim) => shared.lock().claim(label.selector()).map(|found| {
                    found.inspect(|found| *claim = found.0).map(|(_, envelope)| envelope)
                }),
            };
            match found {
                Ok(None) => {}
                Ok(Some(envelope)) => operation.end_with(envelope, Ending::Done),
                Err(error) => operation.fail(error),
            }
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_cancel(operation: Pending) {
    // SAFETY: the header's contract.
    unsafe {
        with_engine(|shared| {
            let mut engine = shared.lock();
            engine.cancel(RequestId(*operation.id()));
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_progress() -> c_int {
    // SAFETY: the header's contract.
    unsafe { with_engine(|shared| complete_all(shared, shared.poll(Engine::next_completion))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_await(operation: Pending) -> bool {
    // SAFETY: the header's contract.
    unsafe {
        with_engine(|shared| {
            (0..POLLS_PER_TURN).any(|_| {
                complete_all(shared, shared.poll(Engine::next_completion));
                operation.has_ended()
            })
        })
    }
}
