//! shmem4py's own suite, built against the installed tree, under each launcher.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use halyard_tests::{Mpi, Run, cached, require, skip, staged};

use crate::job::{Job, Launcher, Reach, operations, slurm_obstacle};

const TESTS: usize = 110;

fn python() -> PathBuf {
    cached("shmem4py/bin/python")
}

/// A copy of its sources, with the extension built in place.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let home = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("shmem4py");
    // It assumes version 1.4 of a library that it does not know, unless told what else is there.
    let features =
        fs::read_to_string(cached("shmem4py/source/src/libshmem/config/sandia.h")).unwrap();
    let features = features.split_whitespace().filter(|word| word.starts_with("PySHMEM_HAVE_"));
    let flags: String = features.map(|feature| format!(" -D{feature}")).collect();

    let mut copy = Command::new("cp");
    copy.arg("-RT").arg(cached("shmem4py/source")).arg(&home).run().succeeded();
    let mut build = Command::new(python());
    build.arg(home.join("src/ffibuilder.py"));
    build.env("OSHCC", staged("bin/halyard-oshcc")).env("CFLAGS", format!("-O0 -g0{flags}"));
    build.run_within(Duration::from_secs(900)).succeeded();
    home
});

fn suite_passes(launcher: Launcher, sizes: &[usize], reach: Reach) {
    for &pes in sizes {
        let job = Job::new(launcher, pes, reach).env("PYTHONPATH", BUILT.join("src"));
        let tests = BUILT.join("test");
        let arguments = ["-m", "unittest", "discover", "--quiet", "-s", tests.to_str().unwrap()];
        let report = job.env("OPENBLAS_NUM_THREADS", "1").succeed(&python(), &arguments);
        let (output, stats) = (&report.output, &report.stats);
        assert_eq!(output.stderr.matches(&format!("Ran {TESTS} tests")).count(), pes, "{output}");
        assert!(!output.stderr.contains("skipped"), "{output}");
        let path = if reach == Reach::Mapped || pes == 1 { "mapped" } else { "served" };
        assert!(operations(stats, path) > 1000 * pes as u64, "{stats:?}");
    }
}

fn passes_under(mpi: Mpi) {
    require!(mpi);
    suite_passes(Launcher::Mpi(mpi), &[1, 2, 4], Reach::Mapped);
}

#[test]
fn passes_alone_and_under_halyard_run() {
    suite_passes(Launcher::Alone, &[1], Reach::Mapped);
    suite_passes(Launcher::Halyard, &[1, 2, 4], Reach::Mapped);
}

#[test]
fn passes_with_direct_mapping_off() {
    suite_passes(Launcher::Halyard, &[1, 2, 4], Reach::Unmapped);
}

#[test]
fn passes_over_tcp() {
    suite_passes(Launcher::Halyard, &[2], Reach::Tcp);
}

#[test]
fn passes_under_open_mpi_4() {
    passes_under(Mpi::OpenMpi4);
}

#[test]
fn passes_under_open_mpi_5() {
    passes_under(Mpi::OpenMpi5);
}

#[test]
fn passes_under_mpich() {
    passes_under(Mpi::Mpich);
}

#[test]
fn passes_under_intel_mpi() {
    passes_under(Mpi::Intel);
}

#[test]
fn passes_under_slurm() {
    if let Some(obstacle) = slurm_obstacle() {
        skip!("{obstacle}");
    }
    for protocol in ["pmi2", "pmix"] {
        suite_passes(Launcher::Slurm(protocol), &[1, 2, 4], Reach::Mapped);
    }
}
