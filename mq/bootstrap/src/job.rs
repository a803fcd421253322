//! A process's membership of its job, whichever launcher started it.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{env, process, thread};

use halyard_hal::{Error, ErrorKind, Result};

use crate::{output, pmi, pmix};

/// What a launcher offers its ranks: a store of keys and values, and a barrier that publishes them.
pub(crate) trait Launcher: Send + Sync {
    /// Stores `value` under a `key` that this rank has not used before.
    fn put(&self, key: &str, value: &[u8]) -> Result<()>;
    /// Waits for all ranks, after which each can get what any has put.
    fn fence(&self) -> Result<()>;
    /// What `rank` put under `key`.
    fn get(&self, rank: usize, key: &str) -> Result<Vec<u8>>;
    /// Asks for the end of the job. It must not wait for another thread's call.
    fn abort(&self, code: i32);
    /// Says that this rank's exit is expected.
    fn leave(&self);
}

/// This process's place among the ranks that were started together.
///
/// All ranks make the same collective calls in the same order. Dropping the job tells the launcher
/// that this rank has finished; one that exits without doing so ends the whole job.
pub struct Job {
    rank: usize,
    size: usize,
    launcher: Option<Box<dyn Launcher>>,
    gathers: AtomicUsize,
    process: u32,
}

impl Job {
    /// Joins the job that started this process, or makes a job of one rank if nothing did.
    ///
    /// A launcher admits each process once.
    pub fn join() -> Result<Self> {
        static JOINED: AtomicBool = AtomicBool::new(false);
        // Nested launchers leave both sets of variables, but only the inner one leaves its socket.
        let through_pmix = pmix::is_offered() && !pmi::is_connected();
        if !through_pmix && !pmi::is_offered() {
            return refuse_unreachable_siblings().and_then(|()| Self::new(0, 1, None));
        }
        if JOINED.swap(true, Relaxed) {
            return Err(Error::new(ErrorKind::Invalid, "this process has already joined its job"));
        }
        if through_pmix {
            let (client, rank, size) = pmix::Client::connect()?;
            Self::new(rank, size, Some(Box::new(client)))
        } else {
            let (client, rank, size) = pmi::Client::connect()?;
            Self::new(rank, size, Some(Box::new(client)))
        }
    }

    fn new(rank: usize, size: usize, launcher: Option<Box<dyn Launcher>>) -> Result<Self> {
        if rank >= size {
            let message = format!("the launcher made this process rank {rank} of only {size}");
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        Ok(Self { rank, size, launcher, gathers: AtomicUsize::new(0), process: process::id() })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks the job has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Gives `mine` to all ranks and returns what each gave, in rank order. Lengths may differ.
    pub fn all_gather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Some(launcher) = &self.launcher else { return Ok(vec![mine.to_vec()]) };
        let key = format!("halyard-{}", self.gathers.fetch_add(1, Relaxed));
        launcher.put(&key, mine)?;
        launcher.fence()?;
        (0..self.size)
            .map(
                |rank| if rank == self.rank { Ok(mine.to_vec()) } else { launcher.get(rank, &key) },
            )
            .collect()
    }

    /// Waits, asleep, until all ranks have called it. No endpoint makes progress meanwhile.
    pub fn barrier(&self) -> Result<()> {
        self.launcher.as_ref().map_or(Ok(()), |launcher| launcher.fence())
    }

    /// Prints `message`, unless it is empty, and ends every rank. The job's exit status is `code`.
    ///
    /// C streams are flushed, and the launcher gets a few seconds to read them. Exit handlers do
    /// not run: they could wait for other ranks.
    pub fn abort(&self, code: i32, message: impl Display) -> ! {
        let message = message.to_string();
        // SAFETY: a null stream means all of them.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        if !message.is_empty() {
            halyard_config::error!("{message}");
        }
        if let Some(launcher) = &self.launcher {
            output::await_reader();
            launcher.abort(code);
        }
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(code) }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // A panic is no orderly end, and a forked child does not speak for its parent.
        if let Some(launcher) = &self.launcher
            && !thread::panicking()
            && process::id() == self.process
        {
            launcher.leave();
        }
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Job").field("rank", &self.rank).field("size", &self.size).finish()
    }
}

/// Each of several tasks would otherwise run as a job of its own, and compute the wrong thing.
fn refuse_unreachable_siblings() -> Result<()> {
    let several = |name| env::var(name).is_ok_and(|count| count.parse().is_ok_and(|n: u32| n > 1));
    let message = if env::var_os("PMI_PORT").is_some() {
        "the launcher offers PMI only on a TCP port (PMI_PORT); run it without -pmi-port"
    } else if several("SLURM_STEP_NUM_TASKS") {
        "srun gave its tasks no way to find each other; add --mpi=pmi2 or --mpi=pmix"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Unsupported, message))
}
