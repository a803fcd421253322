//! Builds OpenSHMEM programs, and runs them under each launcher and over each path.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

pub use halyard_tests::slurm_obstacle;
use halyard_tests::{Mpi, Report, Run, Scratch, Stats, Via, compile, halyard, repository, staged};

/// What starts the PEs.
#[derive(Clone, Copy, Debug)]
pub enum Launcher {
    /// Nothing: the program is its one PE.
    Alone,
    Halyard,
    Mpi(Mpi),
    /// `srun` with this `--mpi`, on a cluster made for the job.
    Slurm(&'static str),
}

/// How the PEs reach each other's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Mapped,
    /// Local PEs, with direct mapping off.
    Unmapped,
    /// As PEs on different machines do.
    Tcp,
}

/// Builds `tests/shmem/NAME.c`, once.
pub fn program(name: &'static str) -> PathBuf {
    static BUILT: LazyLock<Mutex<HashMap<&str, PathBuf>>> = LazyLock::new(Mutex::default);
    let build = || {
        let compiler = Command::new(staged("bin/halyard-oshcc"));
        compile(compiler, &format!("tests/shmem/{name}.c"), &["-Wpedantic", "-O1"])
    };
    BUILT.lock().unwrap().entry(name).or_insert_with(build).clone()
}

/// A job that has not started.
pub struct Job {
    command: Command,
    pes: usize,
    reach: Reach,
    scratch: Scratch,
}

impl Job {
    pub fn new(launcher: Launcher, pes: usize, reach: Reach) -> Self {
        let (scratch, count) = (Scratch::new(), pes.to_string());
        let mut command = match launcher {
            Launcher::Alone => Command::new("env"),
            Launcher::Halyard => halyard(),
            Launcher::Mpi(mpi) => mpi.job(Via::Stock, pes).into_command(),
            Launcher::Slurm(_) => Command::new(repository("tests/shmem/slurm.sh")),
        };
        match launcher {
            Launcher::Halyard => command.args(["run", "-n", &count]),
            Launcher::Slurm(kind) => command.arg(&*scratch).args(["--mpi", kind, "-n", &count]),
            // The program knows nothing of the MPI, and must not need its libraries.
            _ => command.env_remove("LD_LIBRARY_PATH"),
        };
        command.env("HALYARD_STATS", &*scratch);
        match reach {
            Reach::Mapped => &mut command,
            Reach::Unmapped => command.env("HALYARD_ONE_SIDED_MAP", "no"),
            Reach::Tcp => {
                command.env("HALYARD_BACKENDS", "self,tcp").env("HALYARD_TCP_INTERFACES", "lo")
            }
        };
        Self { command, pes, reach, scratch }
    }

    /// A job under `halyard run`, with nothing turned off.
    pub fn local(pes: usize) -> Self {
        Self::new(Launcher::Halyard, pes, Reach::Mapped)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Runs the job to its end, good or bad.
    pub fn run(mut self, program: impl AsRef<OsStr>, arguments: &[&str]) -> Report {
        let output = self.command.arg(program).args(arguments).run();
        Report { output, stats: Stats::read(&self.scratch) }
    }

    /// Runs the job, which must succeed, with every PE on Halyard and on the path that was asked for.
    #[track_caller]
    pub fn succeed(self, program: &Path, arguments: &[&str]) -> Report {
        let (pes, reach) = (self.pes, self.reach);
        let report = self.run(program, arguments).succeeded();
        let Report { stats, output } = &report;
        assert_eq!(stats.0.len(), pes, "{output}");
        let as_asked = match reach {
            Reach::Mapped => operations(stats, "mapped") > 0,
            Reach::Unmapped => pes == 1 || operations(stats, "served") > 0,
            Reach::Tcp => operations(stats, "served") > 0 && operations(stats, "cross_memory") == 0,
        };
        assert!(
            as_asked && !output.complaints().contains("halyard warn"),
            "{stats:?} from {output}"
        );
        report
    }

    /// The same, for a program whose PEs each say that they passed.
    #[track_caller]
    pub fn pass(self, program: &Path, arguments: &[&str]) -> Report {
        let pes = self.pes;
        let report = self.succeed(program, arguments);
        for pe in 0..pes {
            let line = format!("PE {pe} of {pes} passed");
            assert!(report.output.stdout.contains(&line), "no {line:?} from {}", report.output);
        }
        report
    }
}

/// The one-sided operations that all PEs started on `path`.
pub fn operations(stats: &Stats, path: &str) -> u64 {
    stats.sum(&format!("/one_sided/{path}/operations"))
}
