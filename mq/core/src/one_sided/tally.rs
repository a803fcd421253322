//! Counts of operations by path. Each context writes only its own, with no locked instruction.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use halyard_hal::lock::{Mutex, SleepLock};

/// How an operation reaches its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// Loads, stores and atomics on memory that is mapped into the initiator.
    Mapped,
    /// Cross-memory attach: the kernel copies between two local processes.
    CrossMemory,
    /// CUDA IPC: a copy between the GPU memory of two local processes.
    Ipc,
    /// RDMA: the two NICs carry it out.
    Native,
    /// A request that the target's service thread carries out.
    Served,
}

impl Path {
    /// Every path, fastest first.
    pub const ALL: &[Self] =
        &[Self::Mapped, Self::CrossMemory, Self::Ipc, Self::Native, Self::Served];

    /// The path's name in statistics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mapped => "mapped",
            Self::CrossMemory => "cross_memory",
            Self::Ipc => "ipc",
            Self::Native => "native",
            Self::Served => "served",
        }
    }
}

/// What was started on one [`Path`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Puts, gets and atomics. A put with a signal is two.
    pub operations: u64,
    /// The bytes of targets' memory that they cover.
    pub bytes: u64,
}

/// The counts of one writer at a time.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct Tally([[AtomicU64; 2]; Path::ALL.len()]);

impl Tally {
    #[inline(always)]
    pub fn count(&self, path: Path, bytes: usize) {
        self.add(path, Traffic { operations: 1, bytes: bytes as u64 });
    }

    #[inline(always)]
    fn add(&self, path: Path, more: Traffic) {
        for (count, more) in self.0[path as usize].iter().zip([more.operations, more.bytes]) {
            count.store(count.load(Relaxed).wrapping_add(more), Relaxed);
        }
    }

    fn get(&self, path: Path) -> Traffic {
        let [operations, bytes] = &self.0[path as usize];
        Traffic { operations: operations.load(Relaxed), bytes: bytes.load(Relaxed) }
    }
}

/// All of a domain's tallies. One that no context holds goes to the next, counts and all.
#[derive(Debug, Default)]
pub(super) struct Tallies(Mutex<SleepLock, Vec<Arc<Tally>>>);

impl Tallies {
    /// A tally that only the caller writes, until it is dropped.
    pub fn lease(&self) -> Arc<Tally> {
        let mut all = self.0.lock();
        let idle = all.iter_mut().position(|tally| Arc::get_mut(tally).is_some());
        let index = idle.unwrap_or_else(|| {
            all.push(Arc::default());
            all.len() - 1
        });
        all[index].clone()
    }

    pub fn add(&self, path: Path, more: Traffic) {
        self.lease().add(path, more);
    }

    pub fn total(&self, path: Path) -> Traffic {
        let total = Tally::default();
        self.0.lock().iter().for_each(|tally| total.add(path, tally.get(path)));
        total.get(path)
    }
}
