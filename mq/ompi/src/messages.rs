//! Sending, receiving, probing and progress. Each function's contract is in `component/engine.h`.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::DerefMut;

use halyard::raw::{Engine, MatchedQueue, RequestId, SendMode, Shared, Started};
use halyard::{Claim, Result};

use crate::data::{Convertor, Data};
use crate::label::Label;
use crate::operation::{Ended, Ending, Pending};
use crate::process::{report, with_engine, with_unlocked_engine};

/// A pointer that only passes through.
type Opaque = *mut c_void;

unsafe extern "C" {
    fn send_bytes_in_turn(label: Label, data: Data, comm: Opaque, handle: Opaque) -> c_int;
}

/// Polls that a blocking call makes before the rest of Open MPI gets a turn.
const POLLS_PER_TURN: u32 = 32;

/// Ends completed operations, up to the first that must be announced after unlocking. It sets `any`
/// if there is one of either kind.
#[inline(always)]
fn next_ended(engine: &mut Engine, any: &mut bool) -> Option<Ended> {
    loop {
        // SAFETY: every context given to the engine is an operation's, which it completes once.
        let ended = engine.read_completion(
            #[inline(always)]
            |completion| unsafe { Ended::record(completion) },
        )?;
        *any = true;
        if ended.is_some() {
            return ended;
        }
    }
}

/// Announces `first`, and ends the operation of each completion behind it.
#[inline(never)]
fn announce_all(shared: &Shared, first: Ended) {
    let mut next = Some(first);
    while let Some(ended) = next {
        ended.announce();
        next = next_ended(&mut shared.lock(), &mut false);
    }
}

/// Unlocks, having ended the operations that are complete.
#[inline(always)]
fn end_completed(shared: &Shared, mut engine: impl DerefMut<Target = Engine>) {
    let first = next_ended(&mut engine, &mut false);
    drop(engine);
    if let Some(first) = first {
        announce_all(shared, first);
    }
}

/// Polls once, and says whether any operation ended.
#[inline(always)]
fn poll(shared: &Shared) -> bool {
    let (mut any, mut first) = (false, None);
    shared.poll(
        #[inline(always)]
        |engine| {
            first = next_ended(engine, &mut any);
            any.then_some(())
        },
    );
    if let Some(first) = first {
        announce_all(shared, first);
    }
    any
}

/// Starts an operation by `post`, which gives no request if it is done already.
///
/// # Safety
/// The engine is open, and the operation is new.
#[inline(always)]
unsafe fn start(operation: Pending, post: impl FnOnce(&mut Engine) -> Result<Option<RequestId>>) {
    // SAFETY: the caller's promise. While the lock is held, no other thread can end the operation.
    unsafe {
        with_engine(
            #[inline(always)]
            |shared| {
                let mut engine = shared.lock();
                match post(&mut engine) {
                    Ok(Some(request)) => {
                        *operation.id() = request.0;
                        end_completed(shared, engine);
                    }
                    ended => {
                        drop(engine);
                        match ended {
                            Ok(_) => operation.end(Ending::Done),
                            Err(error) => operation.fail(error),
                        }
                    }
                }
            },
        );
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
unsafe extern "C" fn engine_send_bytes(
    label: Label,
    data: Data,
    comm: Opaque,
    handle: Opaque,
) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        let sent = with_unlocked_engine(
            #[inline(always)]
            |engine| engine.send_at_once(label.peer(), label.tag(), data.span()).then_some(0),
        );
        sent.unwrap_or_else(|| send_bytes_in_turn(label, data, comm, handle))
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
unsafe extern "C" fn engine_copy(
    data: Data,
    convertor: Option<Convertor>,
    into: *mut MaybeUninit<u8>,
) -> bool {
    // SAFETY: the header's contract.
    unsafe {
        let room = std::slice::from_raw_parts_mut(into, data.span().len());
        with_engine(|shared| {
            shared.lock().copy_to_host(data.buffer(convertor), room).inspect_err(report).is_ok()
        })
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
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
unsafe extern "C" fn engine_receive_exact(label: Label, data: Data, operation: Pending) -> c_int {
    // SAFETY: the header's contract.
    unsafe {
        let posted = with_unlocked_engine(
            #[inline(always)]
            |engine| {
                engine.append_receive(label.exact_selector(), data.span(), operation.context())
            },
        );
        let Some(request) = posted else { return receive_exact(label, data, operation) };
        *operation.id() = request.0;
        0
    }
}

/// Apart, so that the way above calls nothing and saves no registers.
///
/// # Safety
/// As for `engine_receive_exact`.
#[inline(never)]
unsafe extern "C" fn receive_exact(label: Label, data: Data, operation: Pending) -> c_int {
    // SAFETY: the caller's promise. No other thread can end the operation while the lock is held, nor
    // at all if the engine never kept it.
    unsafe {
        with_engine(|shared| {
            let (mut engine, selector) = (shared.lock(), label.exact_selector());
            match engine.receive_at_once(selector, data.span(), operation.context()) {
                Some(Started::Pending(request)) => {
                    *operation.id() = request.0;
                    end_completed(shared, engine);
                }
                Some(Started::Received(envelope)) => {
                    drop(engine);
                    if !operation.end_quietly(&envelope) {
                        operation.describe(&envelope);
                        operation.end(Ending::Done);
                    }
                }
                None => {
                    drop(engine);
                    engine_receive(label, data, None, operation);
                }
            }
        });
    }
    0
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
                Ok(Some(envelope)) => {
                    operation.describe(&envelope);
                    operation.end(Ending::Done);
                }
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
    unsafe { with_engine(poll) }.into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn engine_await(operation: Pending) -> bool {
    // SAFETY: the header's contract.
    unsafe {
        with_engine(|shared| {
            (0..POLLS_PER_TURN).any(|_| {
                poll(shared);
                operation.has_ended()
            })
        })
    }
}
