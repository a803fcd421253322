//! The install tree, `halyard exec` and `halyard env`, with each real MPI.

use std::process::Command;

use halyard_tests::{Mpi, Output, Run, Scratch, Stats, Via, halyard, require, staged};

/// The program that `make run` runs.
const TOUR: &str = "tools/tour.c";
/// Fewer than two ranks of it send.
const MESSAGES: u64 = 600;

/// Runs the tour under `mpi`'s own launcher, behind `wrapper`, and checks that Halyard carried it.
fn tour_behind(wrapper: &mut Command, mpi: Mpi) -> Output {
    let (launcher, stats) = (mpi.job(Via::Stock, 2).into_command(), Scratch::new());
    wrapper.arg(launcher.get_program()).args(launcher.get_args()).arg(mpi.compile(TOUR));
    let output = mpi.activate(wrapper).env("HALYARD_STATS", &*stats).run().succeeded();
    Stats::read(&stats).assert_carried("shm", MESSAGES);
    output
}

/// Checks that `exec` picks the way `through` for `mpi`, and that `env` gives a working way too.
fn exec_and_env_reach(mpi: Mpi, through: &str) {
    require!(mpi);
    let output = tour_behind(halyard().args(["exec", "--report", "--"]), mpi);
    assert!(output.stderr.contains(through) && output.stderr.contains("shm carried"), "{output}");

    let variables = halyard().arg("env").arg("--mpi").arg(mpi.tool("mpiexec")).run().succeeded();
    let script = variables.stdout + "exec \"$@\"";
    let output = tour_behind(Command::new("sh").args(["-c", &script, "sh"]), mpi);
    assert!(!output.complaints().contains("halyard"), "a healthy run prints nothing: {output}");
}

#[test]
fn open_mpi_4_gets_the_pml() {
    exec_and_env_reach(Mpi::OpenMpi4, "pml component");
}

#[test]
fn open_mpi_5_gets_the_provider() {
    exec_and_env_reach(Mpi::OpenMpi5, "libfabric provider");
}

#[test]
fn mpich_gets_the_provider() {
    exec_and_env_reach(Mpi::Mpich, "libfabric provider");
}

#[test]
fn intel_mpi_gets_the_provider() {
    exec_and_env_reach(Mpi::Intel, "libfabric provider");
}

#[test]
fn tree_works_in_another_place_and_uses_its_own_libraries() {
    require!(Mpi::OpenMpi4);
    let scratch = Scratch::new();
    let moved = scratch.join("moved");
    Command::new("cp").arg("-a").arg(staged("")).arg(&moved).run().succeeded();
    for via in ["pml", "ofi"] {
        let mut exec = Command::new(moved.join("bin/halyard"));
        let exec = exec.args(["exec", "--via", via, "--"]).env("LD_DEBUG", "files");
        let loaded = tour_behind(exec, Mpi::OpenMpi4).stderr;
        assert!(loaded.contains(moved.join("lib/halyard").to_str().unwrap()));
        assert!(!loaded.contains(staged("").to_str().unwrap()));
    }
}

#[test]
fn exec_warns_when_the_job_bypasses_halyard() {
    require!(Mpi::OpenMpi4);
    let job = Mpi::OpenMpi4.job(Via::Best, 2);
    let job = job.options(&["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]);
    let output = job.run(Mpi::OpenMpi4.compile(TOUR), &[]).succeeded().output;
    assert!(output.stderr.contains("no message went through Halyard"), "{output}");
}
