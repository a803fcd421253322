//! How the ranks of a job find each other.
//!
//! A process joins its [`Job`] through whatever started it: PMIx (Open MPI's `mpirun`,
//! `srun --mpi=pmix`), the PMI wire protocol (MPICH's and Intel's `mpiexec`, `srun --mpi=pmi2`,
//! and `halyard run`), or nothing, which makes a job of one rank.
//!
//! ```
//! let job = halyard_bootstrap::Job::join()?;
//! let greetings = job.all_gather(format!("hello from {}", job.rank()).as_bytes())?;
//! assert_eq!(greetings.len(), job.size());
//! # Ok::<(), halyard_hal::Error>(())
//! ```

mod job;
#[doc(hidden)]
pub mod launch;
mod output;
mod pmi;
mod pmix;

pub use job::Job;
