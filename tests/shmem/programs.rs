//! Correct programs get correct results, whichever way their PEs reach each other.

use std::fs;
use std::process::Command;

use halyard_tests::{Run, Scratch, repository, staged};

use crate::job::{Job, Launcher, Reach, operations, program};

/// Makes each of the functions below a test for each [`Reach`].
macro_rules! on_every_path {
    ($($test:ident),* $(,)?) => {
        on_every_path!(@ mapped Mapped $($test)*);
        on_every_path!(@ unmapped Unmapped $($test)*);
        on_every_path!(@ tcp Tcp $($test)*);
    };
    (@ $module:ident $reach:ident $($test:ident)*) => {
        mod $module {$(
            #[test]
            fn $test() {
                super::$test(super::Reach::$reach);
            }
        )*}
    };
}

on_every_path!(
    transfers_atomics_and_waits_do_what_the_standard_says,
    collectives_work_on_teams_and_active_sets_of_any_size,
    contended_atomics_and_locks_reach_exact_totals,
    operations_finish_while_their_target_makes_no_calls,
    a_program_that_never_finalizes_still_serves_its_peers,
);

fn job(pes: usize, reach: Reach) -> Job {
    Job::new(Launcher::Halyard, pes, reach)
}

fn transfers_atomics_and_waits_do_what_the_standard_says(reach: Reach) {
    job(3, reach).pass(&program("transfers"), &[]);
}

fn collectives_work_on_teams_and_active_sets_of_any_size(reach: Reach) {
    // Past eight PEs, a broadcast takes a second step.
    for pes in [2, 11] {
        job(pes, reach).pass(&program("collectives"), &[]);
    }
}

fn contended_atomics_and_locks_reach_exact_totals(reach: Reach) {
    let stats = job(4, reach).pass(&program("contention"), &[]).stats;
    // Two threads in each of three PEs aim 4,000 atomics at each of PE 0's two sets of words.
    let (path, least) =
        (if reach == Reach::Mapped { "mapped" } else { "served" }, 2 * 3 * 4000 * 2);
    assert!(operations(&stats, path) >= least, "{stats:?}");
    assert_eq!(operations(&stats, "served") == 0, reach == Reach::Mapped, "{stats:?}");
}

fn operations_finish_while_their_target_makes_no_calls(reach: Reach) {
    job(2, reach).pass(&program("life"), &["busy_target"]);
}

fn a_program_that_never_finalizes_still_serves_its_peers(reach: Reach) {
    job(3, reach).pass(&program("life"), &["no_finalize"]);
}

#[test]
fn a_program_with_no_launcher_is_one_pe() {
    for name in ["transfers", "collectives", "contention"] {
        Job::new(Launcher::Alone, 1, Reach::Mapped).pass(&program(name), &[]);
    }
}

#[test]
fn static_data_is_symmetric_when_threads_started_before_init() {
    for attach in ["yes", "no"] {
        let job = Job::local(3).env("THREAD_BEFORE_INIT", "1").env("HALYARD_SHM_CMA", attach);
        let stats = job.pass(&program("transfers"), &[]).stats;
        assert!(operations(&stats, "served") >= 3 * 200, "{stats:?}");
    }
}

#[test]
fn a_long_wait_sleeps() {
    Job::local(2).pass(&program("life"), &["long_wait"]);
}

#[test]
fn pes_that_share_a_core_give_way_to_each_other() {
    let core = nix::sched::sched_getcpu().unwrap().to_string();
    let life = program("life");
    Job::local(8).pass("taskset".as_ref(), &["-c", &core, life.to_str().unwrap(), "crowded_ring"]);
}

/// Builds `source` with the compiler wrapper `wrapper`, and runs it on three PEs.
fn passes_when_built_with(wrapper: &str, source: &str, flags: &[&str]) {
    let scratch = Scratch::new();
    let mut compiler = Command::new(staged(wrapper));
    compiler.args(["-Wall", "-Wextra", "-Werror", "-o"]).arg(scratch.join("program"));
    compiler.args(flags).arg(repository(source)).run().succeeded();
    Job::local(3).pass(&scratch.join("program"), &[]);
}

#[test]
fn fortran_puts_gets_and_waits() {
    // gfortran warns of each constant in an included file that the program does not use.
    let flags = ["-Wno-unused-parameter"];
    passes_when_built_with("bin/halyard-oshfort", "tests/shmem/ring.f90", &flags);
}

#[test]
fn cpp_has_overloads_and_a_profiler_can_replace_a_function() {
    passes_when_built_with("bin/halyard-oshc++", "tests/shmem/profiled.cpp", &[]);
}

#[test]
fn the_manuals_example_builds_through_pkg_config_and_counts_its_pes() {
    let page = fs::read_to_string(repository("docs/openshmem.md")).unwrap();
    let example = page.split("```").find_map(|block| block.strip_prefix("c\n")).unwrap();
    let scratch = Scratch::new();
    fs::write(scratch.join("count.c"), example).unwrap();
    let mut build = Command::new("sh");
    build.args(["-c", "cc count.c -o count $(pkg-config --cflags --libs halyard-shmem)"]);
    build.env("PKG_CONFIG_PATH", staged("lib/pkgconfig")).current_dir(&*scratch).run().succeeded();
    let job = Job::local(4).env("LD_LIBRARY_PATH", staged("lib"));
    assert_eq!(job.succeed(&scratch.join("count"), &[]).output.stdout, "4 PEs\n");
}

#[test]
fn the_header_suits_every_c_standard() {
    for standard in ["-std=c89", "-std=c99", "-std=c17"] {
        let mut compiler = Command::new(staged("bin/halyard-oshcc"));
        compiler.args([standard, "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-xc"]);
        compiler.arg(staged("include/shmem.h")).run().succeeded();
    }
}

#[test]
fn the_standards_variables_are_obeyed() {
    let misuse = program("misuse");
    let said = |name, value, mistake| {
        Job::local(2).env(name, value).run(&misuse, &[mistake]).succeeded().output.stderr
    };
    assert_eq!(said("SHMEM_VERSION", "1", "").matches("OpenSHMEM 1.5").count(), 1);
    assert!(said("SMA_INFO", "", "").contains("SHMEM_SYMMETRIC_SIZE"));
    // The level holds from the endpoint's opening on.
    let log = said("SHMEM_DEBUG", "1", "");
    assert!(log.contains("mlx5 is unusable") && log.contains("PE 1 of 2"), "{log}");
    assert!(
        said("SHMEM_SYMMETRIC_SIZE", "1.5m", "full heap").contains("raise SHMEM_SYMMETRIC_SIZE")
    );
    let refused = Job::local(2).env("SHMEM_SYMMETRIC_SIZE", "lots").run(&misuse, &[]);
    refused.output.failed_with("SHMEM_SYMMETRIC_SIZE: \"lots\" is not a size");
}
