//! A thread for the driver's calls that wait for running kernels: frees, unregisters and closes.
//!
//! A kernel may be waiting for a message, so a thread that moves messages must never make them.

use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{process, thread};

use halyard_config::{debug, warn_once};
use halyard_hal::Result;
use nix::sys::signal::{SigSet, SigmaskHow};

use crate::Context;

type Job = Box<dyn FnOnce() + Send>;

/// The way to the thread, and the process that has it. A forked child has none.
static REAPER: Mutex<Option<(u32, Sender<Job>)>> = Mutex::new(None);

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
    let (done, wait) = mpsc::channel();
    submit(Box::new(move || _ = done.send(())));
    wait.recv_timeout(timeout).is_ok()
}

fn submit(job: Job) {
    let mut reaper = REAPER.lock().unwrap_or_else(PoisonError::into_inner);
    if reaper.is_none() {
        *reaper = start().map(|jobs| (process::id(), jobs));
    }
    match &*reaper {
        Some((owner, jobs)) if *owner == process::id() => _ = jobs.send(job),
        // What the job owns may still be in use by the GPU.
        _ => std::mem::forget(job),
    }
}

fn start() -> Option<Sender<Job>> {
    let (jobs, queue) = mpsc::channel::<Job>();
    // A thread inherits its mask, and the program's signals are not ours to take.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).ok()?;
    let builder = thread::Builder::new().name("halyard-cuda".into());
    let thread = builder.spawn(move || queue.into_iter().for_each(|job| job()));
    _ = mask.thread_set_mask();
    thread
        .map_err(|why| warn_once!("cannot start a thread, so GPU memory is not given back: {why}"))
        .ok()?;
    Some(jobs)
}
