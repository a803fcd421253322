//! A thread for the driver's calls that wait for running kernels: frees, unregisters and closes.
//!
//! A kernel may be waiting for a message, so a thread that moves messages must never make them.
//! The driver also blocks other threads' copies while such a call waits, so whoever can choose the
//! moment defers it when the GPU is idle.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{process, thread};

use halyard_config::{debug, warn_once};
use halyard_hal::{Error, Result, without_signals};

use crate::sys::CUstreamCaptureMode;
use crate::{Context, cu};

type Job = Box<dyn FnOnce() + Send>;

/// The way to the thread, and the process that has it. A forked child has none.
static REAPER: Mutex<Option<(u32, Sender<Job>)>> = Mutex::new(None);

static PENDING: AtomicUsize = AtomicUsize::new(0);

/// Runs `job` on that thread, after all earlier ones, with `context` current.
pub fn defer(context: Context, job: impl FnOnce() -> Result<()> + Send + 'static) {
    submit(Box::new(move || {
        // The program may have destroyed the context, and with it what the job would release.
        if let Err(error) = context.enter().and_then(|_entered| job()) {
            debug!("cannot release a CUDA resource: {error}");
        }
    }));
}

/// Waits for all that was deferred so far, and says whether it was done in time.
pub fn settle(timeout: Duration) -> bool {
    if !is_busy() {
        return true;
    }
    let (done, wait) = mpsc::channel();
    submit(Box::new(move || _ = done.send(())));
    wait.recv_timeout(timeout).is_ok()
}

/// Whether anything that was deferred has yet to be done.
pub(crate) fn is_busy() -> bool {
    PENDING.load(SeqCst) > 0
}

fn submit(job: Job) {
    let mut reaper = REAPER.lock().unwrap_or_else(PoisonError::into_inner);
    if reaper.is_none() {
        *reaper = start().map(|jobs| (process::id(), jobs));
    }
    match &*reaper {
        Some((owner, jobs)) if *owner == process::id() => {
            PENDING.fetch_add(1, SeqCst);
            _ = jobs.send(job);
        }
        // What the job owns may still be in use by the GPU.
        _ => std::mem::forget(job),
    }
}

fn start() -> Option<Sender<Job>> {
    let (jobs, queue) = mpsc::channel::<Job>();
    spawn(move || {
        // Otherwise a release would spoil any graph that the program is capturing.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one value.
        _ = unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        for job in queue {
            job();
            PENDING.fetch_sub(1, SeqCst);
        }
    })
    .map_err(|why| warn_once!("{why}, so GPU memory is not given back"))
    .ok()?;
    Some(jobs)
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = without_signals(|| thread::Builder::new().name("halyard-cuda".into()).spawn(work));
    thread.map_err(|cause| Error::system("start a thread", cause))
}
