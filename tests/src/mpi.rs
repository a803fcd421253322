//! Starts jobs on the four MPIs, over Halyard as a user would, or on their own transports.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::{DEADLINE, Output, Run, Scratch, Stats, cached, compile, halyard};

/// An MPI that the set-up scripts install.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mpi {
    /// The distribution's Open MPI, which is 4.1 on Debian 12.
    OpenMpi4,
    /// Open MPI 5, with UCX.
    OpenMpi5,
    /// MPICH 5.
    Mpich,
    /// Intel MPI.
    Intel,
}

/// What carries a job's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// Halyard, in the way that `halyard exec` picks.
    Best,
    /// Halyard's Open MPI component.
    Pml,
    /// Halyard's libfabric provider.
    Ofi,
    /// Halyard's libpsm2.
    Psm2,
    /// The MPI's own transports.
    Stock,
}

impl Mpi {
    /// Its name for people.
    pub fn name(self) -> &'static str {
        match self {
            Self::OpenMpi4 => "Open MPI 4.1",
            Self::OpenMpi5 => "Open MPI 5",
            Self::Mpich => "MPICH",
            Self::Intel => "Intel MPI",
        }
    }

    /// Where it is installed.
    pub fn prefix(self) -> PathBuf {
        match self {
            Self::OpenMpi4 => "/usr".into(),
            Self::OpenMpi5 => cached("ompi5"),
            Self::Mpich => cached("mpich"),
            Self::Intel => cached("impi"),
        }
    }

    /// Whether it is there.
    pub fn is_installed(self) -> bool {
        self.tool("mpiexec").exists()
    }

    /// Whether it is an Open MPI. The others share MPICH's launcher and binary interface.
    pub fn is_open_mpi(self) -> bool {
        matches!(self, Self::OpenMpi4 | Self::OpenMpi5)
    }

    /// One of its programs, such as `mpicc` or `ucx_perftest`.
    pub fn tool(self, name: &str) -> PathBuf {
        let plain = self.prefix().join("bin").join(name);
        // Debian's plain names may lead to another MPI.
        Some(plain.with_added_extension("openmpi")).filter(|own| own.exists()).unwrap_or(plain)
    }

    /// Gives `command` the environment that this MPI's tools and programs need.
    pub fn activate(self, command: &mut Command) -> &mut Command {
        let prefix = self.prefix();
        if self != Self::OpenMpi4 {
            command.env("LD_LIBRARY_PATH", prefix.join("lib"));
        }
        match self {
            Self::OpenMpi4 | Self::OpenMpi5 => command
                .envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]),
            Self::Mpich => command,
            Self::Intel => {
                let path = format!("{}/bin:{}", prefix.display(), std::env::var("PATH").unwrap());
                command.env("I_MPI_ROOT", prefix).env("PATH", path)
            }
        }
    }

    /// Its compiler wrapper `name`, set to use the system's C compiler.
    pub fn compiler(self, name: &str) -> Command {
        let mut compiler = Command::new(self.tool(name));
        self.activate(&mut compiler).env_remove("LD_LIBRARY_PATH");
        compiler.envs(["OMPI_CC", "OSHMEM_CC", "MPICH_CC"].map(|name| (name, "cc")));
        compiler
    }

    /// Builds the MPI program `source`, a path in the repository.
    pub fn compile(self, source: &str) -> PathBuf {
        self.compile_with(source, &[])
    }

    /// The same, with more `flags` for the compiler.
    pub fn compile_with(self, source: &str, flags: &[&str]) -> PathBuf {
        let search = format!("-Wl,-rpath-link,{}/lib", self.prefix().display());
        compile(self.compiler("mpicc"), source, &[flags, &[&search]].concat())
    }

    /// A job of `ranks` on this machine.
    pub fn job(self, via: Via, ranks: usize) -> Job {
        let launcher = self.tool("mpiexec");
        let exec = |choice: &[&str]| {
            let mut command = halyard();
            command.arg("exec").args(choice).arg("--").arg(&launcher);
            command
        };
        let mut command = match via {
            Via::Best => exec(&[]),
            Via::Pml => exec(&["--via", "pml"]),
            Via::Ofi => exec(&["--via", "ofi"]),
            Via::Psm2 => exec(&["--via", "psm2"]),
            Via::Stock => Command::new(&launcher),
        };
        let local: &[&str] = match self.is_open_mpi() {
            true => &["--oversubscribe"],
            false => &["-launcher", "fork", "-hosts", "127.0.0.1"],
        };
        let stats = Scratch::new();
        self.activate(&mut command).env("HALYARD_STATS", &*stats);
        command.args(local).args(["-n", &ranks.to_string()]);
        Job { mpi: self, command, stats, limit: DEADLINE }
    }
}

/// A job that has not started.
#[derive(Debug)]
pub struct Job {
    pub(crate) mpi: Mpi,
    command: Command,
    stats: Scratch,
    limit: Duration,
}

impl Job {
    /// Adds options for the launcher, such as `["--mca", "osc", "pt2pt"]`.
    pub fn options(mut self, options: &[&str]) -> Self {
        self.command.args(options);
        self
    }

    /// Sets a variable for the launcher and its ranks.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Runs the job in `directory`.
    pub fn in_directory(mut self, directory: &Path) -> Self {
        self.command.current_dir(directory);
        self
    }

    /// Replaces the usual [`DEADLINE`].
    pub fn within(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// The launcher's command, still without a program, for a caller that runs it and sets
    /// `HALYARD_STATS` itself.
    pub fn into_command(mut self) -> Command {
        self.command.env_remove("HALYARD_STATS");
        self.command
    }

    /// Runs `program` on every rank, to the job's end, good or bad.
    pub fn run(mut self, program: impl AsRef<OsStr>, arguments: &[&str]) -> Report {
        let output = self.command.arg(program).args(arguments).run_within(self.limit);
        Report { output, stats: Stats::read(&self.stats) }
    }
}

/// What a job left.
#[derive(Debug)]
pub struct Report {
    /// The launcher's status and output.
    pub output: Output,
    /// Halyard's counters.
    pub stats: Stats,
}

impl Report {
    /// Panics unless the job succeeded.
    #[track_caller]
    pub fn succeeded(self) -> Self {
        Self { output: self.output.succeeded(), ..self }
    }
}
