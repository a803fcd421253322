//! Open MPI over Halyard's pml component.

mod builds;

use std::path::PathBuf;

use halyard_tests::workloads::{hpcc, mpi4py};
use halyard_tests::{Job, Mpi, Report, Via, require};

const MPI: Mpi = Mpi::OpenMpi4;

fn job(ranks: usize) -> Job {
    MPI.job(Via::Pml, ranks)
}

fn program(name: &str) -> PathBuf {
    MPI.compile(&format!("tests/mpi/pml/{name}.c"))
}

/// Checks that the program reached its end, that Halyard had nothing to say, and that it carried
/// `messages` between the ranks.
#[track_caller]
fn assert_passed(report: Report, messages: u64) {
    let Report { output, stats } = report.succeeded();
    assert!(
        output.stdout.contains("passed") && !output.complaints().contains("halyard"),
        "{output}"
    );
    stats.assert_carried("shm", messages);
}

#[test]
fn messages_and_collectives_follow_the_standard_on_2_3_8_and_32_ranks() {
    require!(MPI);
    let program = program("semantics");
    for ranks in [2, 3, 8, 32] {
        assert_passed(job(ranks).run(&program, &[]), 100 * ranks as u64);
    }
    assert_passed(job(2).env("HALYARD_LOCK", "debug").run(&program, &[]), 200);
}

#[test]
fn one_sided_calls_work_on_every_kind_of_window() {
    require!(MPI);
    let program = program("windows");
    assert_passed(job(3).run(&program, &[]), 50);
    assert_passed(job(3).run(&program, &["multiple"]), 50);
    // As between machines, where they travel as messages.
    assert_passed(job(3).options(&["--mca", "osc", "sm,pt2pt"]).run(&program, &[]), 100);
}

#[test]
fn threads_get_each_message_once_and_in_order() {
    require!(MPI);
    let program = program("threads");
    for (ranks, lock) in [(2, "auto"), (3, "debug")] {
        let job = job(ranks).options(&["--bind-to", "none"]).env("HALYARD_LOCK", lock);
        assert_passed(job.run(&program, &[]), 2400 * ranks as u64);
    }
}

#[test]
fn dead_rank_fails_every_wait_for_it_and_is_named() {
    require!(MPI);
    let output = job(3).options(&["--enable-recovery"]).run(program("death"), &[]).output;
    let survived = |rank| output.stdout.contains(&format!("rank {rank} survived"));
    assert!(survived(0) && survived(1), "{output}");
    let names_it = |line: &str| line.starts_with("halyard error") && line.contains("rank 2");
    assert!(output.stderr.lines().any(names_it), "{output}");
}

#[test]
fn bad_setting_stops_the_job_and_is_named() {
    require!(MPI);
    // Given to the ranks alone, since `halyard exec` would catch it first.
    let job = job(2).options(&["-x", "HALYARD_BACKENDS=smh"]);
    job.run(program("semantics"), &[]).output.failed_with("no backend \"smh\"");
}

#[test]
fn hpcc_passes() {
    require!(MPI);
    hpcc(job(2), 1, 2).stats.assert_carried("shm", 10_000);
}

#[test]
fn mpi4py_suite_passes() {
    require!(MPI);
    // Open MPI's launcher hangs now and then among that module's hundred spawns, on ob1 too.
    mpi4py(job(2), &["-e", "test_spawn"], 1950).stats.assert_carried("shm", 50_000);
}
