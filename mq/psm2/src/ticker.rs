//! The receive thread: makes progress now and then for a program that makes no calls.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{mem, process};

use halyard::{Error, Result};
use halyard_hal::without_signals;

const PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Ticker(Mutex<Option<Running>>);

struct Running {
    /// The thread ends when this is dropped.
    tether: Sender<()>,
    thread: JoinHandle<()>,
    process: u32,
}

impl Ticker {
    /// Calls `advance` each period, and again at once for as long as that finds work.
    pub fn start(&self, advance: impl Fn() -> bool + Send + 'static) -> Result<()> {
        let (tether, held) = mpsc::channel();
        let tick = move || {
            let mut pause = PERIOD;
            while held.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                pause = if advance() { Duration::ZERO } else { PERIOD };
            }
        };
        let thread =
            without_signals(|| thread::Builder::new().name("halyard-psm2".into()).spawn(tick))
                .map_err(|cause| Error::system("start the receive thread", cause))?;
        self.replace(Some(Running { tether, thread, process: process::id() }));
        Ok(())
    }

    pub fn stop(&self) {
        match self.replace(None) {
            Some(Running { tether, thread, process }) if process == process::id() => {
                drop(tether);
                // A handler that exits runs the program's clean-up on that very thread.
                if thread.thread().id() != thread::current().id() {
                    _ = thread.join();
                }
            }
            // A forked child has no such thread.
            other => mem::forget(other),
        }
    }

    fn replace(&self, running: Option<Running>) -> Option<Running> {
        mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), running)
    }
}
