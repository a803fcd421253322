//! Other people's MPI suites. Each function runs one on a [`Job`] and panics unless it passes.
//! The caller then checks the counters, since a suite also passes when Halyard is bypassed.

use std::fs;
use std::net::ToSocketAddrs;
use std::time::Duration;

use crate::{Job, Mpi, Report, Scratch, cached};

const LIMIT: Duration = Duration::from_secs(900);

/// The options that leave out what would fail whatever carried the messages.
fn unsuitable() -> Vec<&'static str> {
    // On several ranks this module makes no MPI call, and only times Python's threads.
    let mut options = vec!["-e", "test_util_pool"];
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    if (host.trim(), 0).to_socket_addrs().is_err() {
        options.extend(["-x", "test_dynproc.*.testJoin"]);
    }
    options
}

/// Runs mpi4py's suite with `arguments` (`-e MODULE` and `-x PATTERN` exclude, `-i` and `-k`
/// include), and checks that each rank ran at least `tests`, counting those that mpi4py skips.
pub fn mpi4py(job: Job, arguments: &[&str], tests: usize) -> Report {
    let main = cached("mpi4py/test/main.py");
    assert!(main.exists(), "mpi4py is missing: run tools/setup/mpi4py.sh");
    let (interface, scratch) =
        (if job.mpi.is_open_mpi() { "openmpi" } else { "mpich" }, Scratch::new());
    let job = job.env("MPI4PY_MPIABI", interface).in_directory(&scratch).within(LIMIT);
    let arguments = [&[main.to_str().unwrap(), "-v"], &unsuitable()[..], arguments].concat();
    let report = job.run(cached("mpi4py/bin/python"), &arguments).succeeded();
    let count = |after: &str| after.split_once(" test")?.0.parse::<usize>().ok();
    let fewest = report.output.stderr.split("Ran ").filter_map(count).min();
    assert!(fewest >= Some(tests), "ran {fewest:?} tests, not {tests}: {}", report.output);
    report
}

/// Runs the HPC Challenge on a job of `rows * columns` ranks of [`Mpi::OpenMpi4`].
pub fn hpcc(job: Job, rows: usize, columns: usize) -> Report {
    let scratch = Scratch::new();
    // One value to a line, after two lines of title: the output, one problem of order 600 in
    // blocks of 80, the grid, the residual's limit, and one choice for each variant of the solver.
    let values = format!("HPL.out 8 1 600 1 80 0 1 {rows} {columns} 16.0");
    let variants = "1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 # 0 1200 0 40";
    let input = format!("title title {values} {variants} ").replace(' ', "\n");
    fs::write(scratch.join("hpccinf.txt"), input).unwrap();
    let report = job.in_directory(&scratch).within(LIMIT).run("hpcc", &[]).succeeded();
    let results = fs::read_to_string(scratch.join("hpccoutf.txt")).unwrap();
    let passed = ["Success=1", "HPL_N=600"].iter().all(|line| results.contains(line));
    assert!(passed && !results.contains("FAILED"), "hpcc failed:\n{results}");
    report
}

/// Runs one of Intel's benchmark programs, such as `IMB-MPI1`, on Intel MPI or MPICH, and checks
/// that it went through at least `sections` benchmarks.
pub fn imb(job: Job, program: &str, arguments: &[&str], sections: usize) -> Report {
    let report = job.within(LIMIT).run(Mpi::Intel.tool(program), arguments).succeeded();
    let stdout = &report.output.stdout;
    let finished = stdout.contains("All processes entering MPI_Finalize");
    assert!(finished && stdout.matches("# Benchmarking").count() >= sections, "{}", report.output);
    report
}
