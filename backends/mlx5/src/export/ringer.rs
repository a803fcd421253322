//! The thread that rings doorbells for kernels that cannot.
//!
//! Kernels write the doorbell records as ever, only now in host memory. So the thread has no state
//! to share with them: it rings whenever a record has changed.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use halyard_hal::{Error, Result, without_signals};

use crate::bank::Bank;
use crate::uar::Uar;

const LONGEST_SLEEP: Duration = Duration::from_millis(1);
const SWEEPS_PER_YIELD: usize = 64;

/// Dropping it stops the thread.
pub struct Ringer {
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Ringer {
    /// The thread sleeps between looks once it has been idle for `spin`.
    pub fn start(bank: Arc<Bank>, spin: Duration) -> Result<Self> {
        let mut rung =
            (0..bank.pairs.len()).map(|pair| bank.announced(pair)).collect::<Result<Vec<_>>>()?;
        let stopping = Arc::new(AtomicBool::new(false));
        let stop = stopping.clone();
        let run = move || {
            let mut idle_since = Instant::now();
            while !stop.load(Acquire) {
                if (0..SWEEPS_PER_YIELD).any(|_| sweep(&bank, &mut rung)) {
                    idle_since = Instant::now();
                } else if let Some(overdue) = idle_since.elapsed().checked_sub(spin) {
                    thread::sleep((overdue / 8).min(LONGEST_SLEEP));
                } else {
                    thread::yield_now();
                }
            }
            // The next ringer takes all that is announced by now for rung.
            sweep(&bank, &mut rung);
        };
        let thread =
            without_signals(|| thread::Builder::new().name("halyard-bell".into()).spawn(run))
                .map_err(|cause| Error::system("start the doorbell thread", cause))?;
        Ok(Self { stopping, thread: Some(thread) })
    }
}

/// Says whether it rang.
fn sweep(bank: &Bank, rung: &mut [u16]) -> bool {
    let mut rang = false;
    for (index, (pair, rung)) in bank.pairs.iter().zip(rung).enumerate() {
        if let Some(end) = bank.announced(index).ok().filter(|end| end != rung) {
            pair.uar.ring(Uar::chime(pair.number, end));
            (*rung, rang) = (end, true);
        }
    }
    rang
}

impl Drop for Ringer {
    fn drop(&mut self) {
        self.stopping.store(true, Release);
        _ = self.thread.take().map(JoinHandle::join);
    }
}
