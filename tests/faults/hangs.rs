//! `halyard inspect`, and stall reports.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use halyard::Selector;
use halyard_tests::{
    DEADLINE, Mpi, Output, Run, Scratch, Via, again, compile, halyard, require, role, staged,
};
use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use crate::open;
use crate::talk::{pass, until};

pub fn program(mpi: Mpi) -> PathBuf {
    mpi.compile("tests/faults/stuck.c")
}

fn inspect(targets: &[impl AsRef<OsStr>]) -> Output {
    halyard().arg("inspect").args(targets).run()
}

/// Waits for an answer that holds all of `parts`. On a busy machine, a process may stall elsewhere
/// on the way to its hang, and an engine may miss the second in which it is to answer.
#[track_caller]
fn await_answer(targets: &[impl AsRef<OsStr>], parts: &[&str]) -> String {
    let start = Instant::now();
    loop {
        let output = inspect(targets);
        let Some(missing) = parts.iter().find(|part| !output.stdout.contains(*part)) else {
            return output.succeeded().stdout;
        };
        assert!(start.elapsed() < DEADLINE, "no {missing:?} in {output}");
        thread::sleep(Duration::from_millis(100));
    }
}

fn reports_in(directory: &Path) -> usize {
    let files = directory.read_dir().into_iter().flatten().flatten();
    files.filter(|file| file.path().extension().is_some_and(|end| end == "json")).count()
}

/// Checks the live ranks and their stall reports for the circle, and for these `details`.
fn find_the_deadlock(mpi: Mpi, details: &[&str]) {
    let (directory, mut command) = (Scratch::new(), mpi.job(Via::Best, 3).into_command());
    command.arg(program(mpi)).current_dir(&*directory).env("HALYARD_STALL_REPORT", "300ms");
    let mut job = command.start();
    let processes = [0, 1, 2].map(|rank| {
        job.wait_for_line(&format!("rank {rank} is")).rsplit(' ').next().unwrap().to_owned()
    });
    let circle = "These wait in a circle: rank 0 -> rank 1 -> rank 2 -> rank 0\n";
    let (stalls, parts) = (directory.join("halyard-stalls"), [details, &[circle]].concat());
    await_answer(&[&stalls], &parts);
    until("a report of each rank", || reports_in(&stalls) == 3);
    await_answer(&processes, &parts);
}

#[test]
fn deadlock_of_three_open_mpi_ranks_is_shown_as_a_circle_with_mpi_tags() {
    require!(Mpi::OpenMpi4);
    let details = [
        "receive from rank 1, tag 70 on communicator 0, for ",
        "message from rank 1, tag 71 on communicator 0, 4 bytes, for ",
        "send to rank 2, tag 72 on communicator 0, 1048576 bytes, for ",
        "its sender waits for a receive",
        "probe from rank 0, tag 73 on communicator 0, for ",
    ];
    find_the_deadlock(Mpi::OpenMpi4, &details);
}

#[test]
fn deadlock_of_three_ranks_over_the_provider_is_shown_as_a_circle() {
    require!(Mpi::Mpich, Mpi::OpenMpi5);
    for mpi in [Mpi::Mpich, Mpi::OpenMpi5] {
        find_the_deadlock(mpi, &["receive from rank 1, tag 0x", "probe from rank 0, tag 0x"]);
    }
}

#[test]
fn pe_in_a_barrier_is_reported_with_the_pe_that_it_waits_for() {
    let compiler = Command::new(staged("bin/halyard-oshcc"));
    let (program, stalls) =
        (compile(compiler, "tests/faults/absent.c", &["-Wpedantic"]), Scratch::new());
    let mut command = halyard();
    command.args(["run", "-n", "2"]).arg(program).env("HALYARD_STALL_DIR", &*stalls);
    let _job = command.env("HALYARD_STALL_REPORT", "100ms").start();
    await_answer(
        &[&*stalls],
        &["rank 0, pid", "wait for rank 1, shmem_barrier_all", "Look at rank 1, pid"],
    );
}

#[test]
fn sleeping_process_tells_ages_and_held_senders_with_no_setting() {
    if role().is_some() {
        let (receiver, sender) = (open("shm", &[("UNEXPECTED_HEADERS", "20")]), open("shm", &[]));
        let (to, own) =
            (pass(&sender, &receiver, 0), receiver.add_peer(&receiver.address()).unwrap());
        (0..30).for_each(|tag| sender.send(to, 0x100 + tag, &[]).unwrap());
        until("the hold", || {
            (receiver.progress(), receiver.statistics().get("flow.senders_held") > 0).1
        });
        let first = receiver.start_receive(Selector::tag(0xa).from(own), Vec::new()).unwrap();
        // An age counts from the engine's next look at the clock, which it takes before a sleep.
        while !receiver.arm() {}
        receiver.wait(first, Duration::from_secs(2)).unwrap_err();
        receiver.start_receive(Selector::tag(0xb).from(own), Vec::new()).unwrap();
        println!("asleep");
        receiver.wait(first, DEADLINE).unwrap_err();
    }
    let (start, mut child) = (Instant::now(), again("sleeper").start());
    child.wait_for_line("asleep");
    let process = child.pid().to_string();
    let parts =
        ["must keep its messages", "tag 0x107, 0 bytes", "more like it", "makes no Halyard calls"];
    await_answer(&[&process], &parts);
    let reports: Vec<Value> =
        serde_json::from_str(&await_answer(&["--json", &process], &["tag 0xb"])).unwrap();
    let pending = &reports.iter().find(|report| report["answered"] == true).unwrap()["pending"];
    assert_eq!((&pending[0]["what"], &pending[1]["what"]), (&"tag 0xa".into(), &"tag 0xb".into()));
    let [first, second] = [0, 1].map(|at| pending[at]["age"].as_f64().unwrap());
    assert!(first > second && (2.0..start.elapsed().as_secs_f64()).contains(&first), "{pending}");

    kill(child.pid(), Signal::SIGKILL).unwrap();
    child.finish_within(DEADLINE);
    inspect(&[&process]).failed_with(&format!("there is no process {process}"));
}

#[test]
fn report_lasts_as_long_as_its_stall() {
    let stalls = Scratch::new();
    let settings = [("STALL_REPORT", "50ms"), ("STALL_DIR", stalls.to_str().unwrap())];
    let (stalled, other) = (open("tcp", &settings), open("tcp", &settings));
    let to = pass(&other, &stalled, 0);
    for closes in [false, true] {
        let receive = stalled.start_receive(Selector::tag(5), Vec::new()).unwrap();
        until("a report", || (stalled.progress(), other.progress(), reports_in(&stalls) > 0).2);
        if !closes {
            other.send(to, 5, &[]).unwrap();
            stalled.wait(receive, DEADLINE).unwrap();
            until("the report to go", || (stalled.progress(), reports_in(&stalls) == 0).1);
        }
    }
    drop(stalled);
    inspect(&[&*stalls]).failed_with("holds no stall report");
}

#[test]
fn process_with_no_endpoint_is_named_as_such() {
    let launcher = Command::new("sleep").arg("600").start();
    inspect(&[launcher.pid().to_string()]).failed_with("has no Halyard endpoint");
}
