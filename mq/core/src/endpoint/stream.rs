//! Sends and receives in the order of a CUDA stream.
//!
//! Each call puts a gate in the stream. A thread waits for the stream to come to it, carries out
//! the operations, and lets the stream pass, so the program need make no further call.

use std::ffi::c_void;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{mem, process};

use halyard_cuda::Gates;
use halyard_hal::lock::AnyLock;
use halyard_hal::{Error, MatchedQueue, Outcome, Peer, Result, Selector, SendMode, Span, Tag};

use super::{Inner, SharedEndpoint, timed_out};
use crate::engine::invalid;
use crate::one_sided::Pause;
use crate::wait::Deadline;

/// How often the thread looks whether its queue is being dropped.
const GLANCE: Duration = Duration::from_millis(50);
/// Sleeps of a wait for a gate, between two looks at the stream's health: about a second.
const SLEEPS_PER_CHECK: u32 = 1024;

/// Sends and receives that start when a CUDA stream comes to them, and that its later work waits for.
///
/// While one is pending, no thread may make a CUDA call that both waits for the GPU and keeps others
/// out of the driver, as `cudaFree` does. Dropping the queue waits up to `HALYARD_CLOSE_TIMEOUT`,
/// and then cancels what is left. Cancelling a send that is already offered waits for its receiver.
/// A forked child may only drop it.
pub struct StreamQueue {
    shared: Arc<Shared>,
    /// The numbers of the last gate, and of the last that has a step.
    placed: u64,
    awaited: u64,
    close_timeout: Duration,
    process: u32,
    thread: Option<(mpsc::Sender<Step>, JoinHandle<()>)>,
}

struct Shared {
    gates: Gates,
    abandoned: AtomicBool,
    failure: Mutex<Option<Error>>,
}

/// What happens at one gate.
struct Step {
    gate: u64,
    send: Option<(Peer, Tag, Span)>,
    receive: Option<(Selector, Span)>,
}

impl StreamQueue {
    /// A queue on `stream`, a `cudaStream_t` or `CUstream`. Null is the current context's default
    /// stream. `endpoint` may be an `Arc` of it.
    ///
    /// # Safety
    /// The stream outlives the queue.
    pub unsafe fn new<E>(endpoint: E, stream: *mut c_void) -> Result<Self>
    where
        E: Deref<Target = SharedEndpoint> + Send + 'static,
    {
        if !endpoint.shared.takes_a_lock() {
            return Err(invalid("a stream needs an endpoint that was opened for several threads"));
        }
        // SAFETY: the caller's promise.
        let gates = unsafe { Gates::new(stream) }?;
        let close_timeout = {
            let engine = &mut endpoint.shared.lock().engine;
            // Making a stream can wait for the others, so it must come before any gate.
            engine.prepare_gpu(gates.context())?;
            engine.settings().close_timeout
        };
        let (placed, (steps, queue)) = (gates.opened(), mpsc::channel());
        let shared = Arc::new(Shared { gates, abandoned: false.into(), failure: None.into() });
        let worker = shared.clone();
        let thread = halyard_cuda::spawn(move || {
            let _entered = worker.gates.context().enter();
            for step @ Step { gate, .. } in queue {
                let done = worker.await_gate(gate).and_then(|()| worker.carry_out(&endpoint, step));
                if let Err(error) = done {
                    worker.failure().get_or_insert(error);
                }
                worker.gates.open(gate);
            }
        })?;
        let (process, thread) = (process::id(), Some((steps, thread)));
        Ok(Self { shared, placed, awaited: placed, close_timeout, process, thread })
    }

    /// Sends `span` as the stream's work so far leaves it. Later work may change it.
    ///
    /// # Safety
    /// The span is readable, and otherwise unchanged, while the stream is at this point.
    pub unsafe fn send(&mut self, peer: Peer, tag: impl Into<Tag>, span: Span) -> Result<()> {
        self.enqueue(Some((peer, tag.into(), span)), None)
    }

    /// Receives into `span` after the stream's work so far. Later work sees the message. One that
    /// is longer than the span counts as a failure.
    ///
    /// # Safety
    /// The span is writable, and otherwise unused, while the stream is at this point.
    pub unsafe fn receive(&mut self, selector: Selector, span: Span) -> Result<()> {
        self.enqueue(None, Some((selector, span)))
    }

    /// A send and a receive at the same point, so that two ranks which swap buffers cannot deadlock.
    ///
    /// # Safety
    /// As for both, and the spans lie apart.
    pub unsafe fn exchange(
        &mut self,
        (peer, tag, sent): (Peer, impl Into<Tag>, Span),
        received: (Selector, Span),
    ) -> Result<()> {
        self.enqueue(Some((peer, tag.into(), sent)), Some(received))
    }

    fn enqueue(
        &mut self,
        send: Option<(Peer, Tag, Span)>,
        receive: Option<(Selector, Span)>,
    ) -> Result<()> {
        let settle = halyard_cuda::inspect;
        let send = send.map(|(peer, tag, span)| settle(span).map(|span| (peer, tag, span)));
        let receive = receive.map(|(selector, span)| settle(span).map(|span| (selector, span)));
        let step =
            Step { gate: self.placed + 1, send: send.transpose()?, receive: receive.transpose()? };
        // The stream may announce even a gate that could not be placed, so its number is spent.
        self.placed = step.gate;
        self.shared.gates.place(step.gate)?;
        self.awaited = step.gate;
        _ = self.thread.as_ref().map(|(steps, _)| steps.send(step));
        Ok(())
    }

    /// Waits until every operation so far has ended, and returns the first failure since the last
    /// call. The stream passes an operation that fails, so this is the only sign of one.
    pub fn finish(&mut self, deadline: impl Into<Deadline>) -> Result<()> {
        let (mut pause, mut deadline) = (Pause::default(), deadline.into());
        while self.shared.gates.opened() < self.awaited {
            if deadline.has_passed() {
                return Err(timed_out("the operations on a stream"));
            }
            pause.once();
        }
        self.shared.failure().take().map_or(Ok(()), Err)
    }
}

impl Drop for StreamQueue {
    fn drop(&mut self) {
        // A forked child has neither the thread nor the gates' memory.
        if self.process != process::id() {
            return mem::forget((self.thread.take(), self.shared.clone()));
        }
        if let Err(error) = self.finish(self.close_timeout) {
            halyard_config::warn!("{error}");
        }
        self.shared.abandoned.store(true, Relaxed);
        if let Some((steps, thread)) = self.thread.take() {
            drop(steps);
            _ = thread.join();
        }
        self.shared.gates.open(self.placed);
    }
}

impl Shared {
    fn failure(&self) -> MutexGuard<'_, Option<Error>> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn await_gate(&self, gate: u64) -> Result<()> {
        let (mut pause, mut sleeps) = (Pause::default(), 0u32);
        while !self.abandoned.load(Relaxed) {
            if self.gates.has_arrived(gate) {
                return Ok(());
            }
            if pause.once() {
                sleeps = sleeps.wrapping_add(1);
                sleeps.is_multiple_of(SLEEPS_PER_CHECK).then(|| self.gates.check()).transpose()?;
            }
        }
        Err(timed_out("a stream"))
    }

    /// Runs no handlers: those belong on the program's threads.
    fn carry_out(&self, endpoint: &SharedEndpoint, Step { send, receive, .. }: Step) -> Result<()> {
        let posted = {
            let Inner { engine, operations, .. } = &mut *endpoint.shared.lock();
            let receive = receive.map(|(selector, span)| {
                operations.start(None, None, 0, |word| {
                    // SAFETY: the promises of the calls that made the step, which the stream is now at.
                    unsafe { engine.receive(selector, span.into(), word) }.map(Some)
                })
            });
            let send = send.map(|(peer, tag, span)| {
                // SAFETY: as above.
                operations.start(None, None, 0, |word| unsafe {
                    engine.send(peer, tag, span.into(), SendMode::Standard, word)
                })
            });
            [send, receive]
        };
        let mut result = Ok(());
        for handle in posted.into_iter().flatten() {
            let ended =
                handle.and_then(|handle| self.await_end(endpoint, handle.index(), result.is_err()));
            result = result.and(ended);
        }
        result
    }

    fn await_end(&self, endpoint: &SharedEndpoint, index: u32, mut unwanted: bool) -> Result<()> {
        let mut cancelled = false;
        let mut look = |Inner { engine, operations, .. }: &mut Inner<AnyLock>| {
            unwanted |= self.abandoned.load(Relaxed);
            if unwanted && !std::mem::replace(&mut cancelled, true) {
                operations.cancel(engine, index);
            }
            operations.collect(engine);
            operations.is_finished(index).then(|| operations.take(index))
        };
        let record = loop {
            if let Some(record) = endpoint.shared.wait(GLANCE, &mut look) {
                break record;
            }
        };
        match record.outcome {
            Some(Outcome::Failed(error)) => Err(error),
            Some(Outcome::Cancelled) => Err(timed_out("an operation on a stream")),
            Some(Outcome::Truncated { received }) => Err(invalid(format_args!(
                "a message of {} bytes came to a stream's buffer of {received}",
                record.envelope.length
            ))),
            _ => Ok(()),
        }
    }
}
