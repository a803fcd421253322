//! The libraries as guests in another's process: they change nothing, and misuse no memory.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use halyard_tests::{Mpi, Run, Via, compile, halyard, repository, require, skip, staged, target};

use crate::{ALL_TO_ALL, c_program, talk};

#[test]
fn handlers_mask_affinity_environment_and_inherited_descriptors_stay_as_they_were() {
    let include = format!("-I{}", staged("include").display());
    let guest = compile(Command::new("cc"), "tests/faults/guest.c", &[&include, "-ldl"]);
    for (face, library) in [
        ("capi", "lib/libhalyard.so.0"),
        ("shmem", "lib/libhalyard_shmem.so"),
        ("psm2", "lib/halyard/psm2/libpsm2.so.2"),
        ("ofi", "lib/halyard/libfabric/libhalyard-fi.so"),
    ] {
        let mut command = Command::new(&guest);
        command.arg(face).arg(staged(library)).env("HALYARD_TCP_INTERFACES", "lo");
        let output = command.env("HALYARD_STALL_REPORT", "1h").run().succeeded();
        assert_eq!((&*output.stdout, &*output.stderr), ("passed\n", ""), "{face}");
    }
}

/// The best of several, since only a wait for absent hardware would slow them all.
#[test]
fn start_up_does_not_wait_for_backends_that_cannot_work() {
    let is_quick = |_| {
        let start = Instant::now();
        let _endpoint = talk::try_open(&[talk::LOOPBACK[1]]).unwrap();
        start.elapsed() < Duration::from_millis(100)
    };
    assert!((0..50).any(is_quick));
}

/// It runs one thread at a time, and unless told to be fair lets a spinning one starve the others.
const VALGRIND: [&str; 3] = ["valgrind", "--quiet", "--fair-sched=try"];
const LEAKS: [&str; 3] = [
    "--leak-check=full",
    "--show-leak-kinds=definite",
    concat!("--suppressions=", env!("CARGO_MANIFEST_DIR"), "/faults/programs.supp"),
];

/// Runs `program`, which prints that it passed, under valgrind.
fn check(
    ranks: usize,
    backend: &str,
    program: &Path,
    arguments: &[&str],
    variables: &[(&str, &str)],
) {
    let mut command = if ranks > 1 { halyard() } else { Command::new("env") };
    if ranks > 1 {
        command.args(["run", "-n", &ranks.to_string()]);
    }
    command.args(VALGRIND).args(LEAKS);
    command.arg(program).args(arguments).envs(variables.iter().copied());
    command.env("HALYARD_BACKENDS", format!("self,{backend}")).env("HALYARD_TCP_INTERFACES", "lo");
    let output = command.run().succeeded();
    assert!(output.stdout.contains("passed") && !output.stderr.contains("=="), "{output}");
}

#[test]
fn c_api_is_clean_under_valgrind() {
    check(2, "tcp", &ALL_TO_ALL, &["200000"], &[]);
    check(2, "shm", &c_program("tests/mpi/capi/messages.c"), &[], &[]);
    check(1, "shm", &c_program("tests/mpi/capi/misuse.c"), &[], &[]);
}

#[test]
fn openshmem_is_clean_under_valgrind() {
    let compiler = Command::new(staged("bin/halyard-oshcc"));
    let program = compile(compiler, "tests/net/exchange.c", &["-Wpedantic"]);
    // The search for leaks reads the whole heap.
    check(2, "shm", &program, &[], &[("SHMEM_SYMMETRIC_SIZE", "4M")]);
}

/// The library holds the device API's too.
#[test]
fn dispatch_and_combine_are_clean_under_valgrind() {
    let (include, lib) = (target("moe/include"), target("moe/lib"));
    let flags = [format!("-I{}", include.display()), format!("-L{}", lib.display())];
    let flags = [&flags[0], &flags[1], "-lhalyard_moe"];
    let program = compile(Command::new("cc"), "tests/moe/arguments.c", &flags);
    check(1, "shm", &program, &[], &[("LD_LIBRARY_PATH", lib.to_str().unwrap())]);
}

#[test]
fn provider_is_clean_under_valgrind() {
    let flags = [repository("tests/mpi/provider/messages.c"), "-lfabric".into()];
    let rig = compile(Command::new("cc"), "tests/mpi/provider/rig.c", &flags);
    let path = staged("lib/halyard/libfabric");
    let variables = [("FI_PROVIDER", "halyard"), ("FI_PROVIDER_PATH", path.to_str().unwrap())];
    let cases = [
        "receives_heed_mask_source_and_kind_and_report_data_and_source",
        "peek_finds_claim_hides_and_discard_drops",
        "multi_receive_buffers_fill_in_turn_and_are_released_once",
    ];
    check(1, "shm", &rig, &cases, &variables);
}

#[test]
fn libpsm2_is_clean_under_valgrind() {
    if !Path::new("/usr/include/psm2.h").exists() {
        skip!("libpsm2-dev is not installed; it exists only for x86-64");
    }
    let program = compile(Command::new("cc"), "tests/psm2/sequences.c", &["-lpsm2"]);
    let mut command = Command::new(VALGRIND[0]);
    command
        .args(&VALGRIND[1..])
        .args(LEAKS)
        .arg(program)
        .arg("1")
        .env("HALYARD_BACKENDS", "self,shm");
    let output = command.env("LD_LIBRARY_PATH", staged("lib/halyard/psm2")).run().succeeded();
    assert!(output.stdout.contains("sent") && !output.stderr.contains("=="), "{output}");
}

#[test]
fn pml_component_is_clean_under_valgrind() {
    let mpi = Mpi::OpenMpi4;
    require!(mpi);
    let program = mpi.compile("tools/tour.c");
    let arguments = [&VALGRIND[1..], &["--num-callers=4", program.to_str().unwrap()]].concat();
    let report = mpi.job(Via::Pml, 2).run(VALGRIND[0], &arguments).succeeded();
    report.stats.assert_carried("shm", 2);
    // Open MPI has findings of its own.
    let is_ours =
        |line: &str| line.starts_with("==") && (line.contains("halyard") || line.contains(".rs:"));
    assert!(!report.output.stderr.lines().any(is_ours), "{}", report.output);
}
