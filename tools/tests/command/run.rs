//! `halyard run`. The launcher behind it has its own tests.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use halyard_tests::{Output, Run, Scratch, skip};

use crate::{halyard, with_unread_stderr};

/// Checks that the process whose number the job printed has ended.
fn assert_ended(output: &Output) {
    let process: u32 = output.stdout.trim().parse().unwrap();
    assert!(!Path::new(&format!("/proc/{process}/exe")).exists(), "{output}");
}

#[test]
fn every_rank_starts_with_its_number_and_the_program_s_own_options() {
    let script = "echo $HALYARD_RANK/$HALYARD_SIZE $1";
    let output = halyard("run -n 3 sh -c").args([script, "sh", "--pin"]).run().succeeded();
    let mut lines: Vec<_> = output.stdout.lines().collect();
    lines.sort();
    assert_eq!(lines, ["0/3 --pin", "1/3 --pin", "2/3 --pin"]);
}

#[test]
fn failing_rank_gives_the_job_its_status() {
    assert_eq!(halyard("run -n 2 sh -c").arg("exit 7").run().status.code(), Some(7));
}

#[test]
fn bad_setting_fails_once_before_any_rank_starts() {
    let output = halyard("run -n 4 echo started").env("HALYARD_LOG", "loud").run();
    let output = output.failed_with("HALYARD_LOG: bad value \"loud\"");
    assert_eq!((&*output.stdout, output.stderr.lines().count()), ("", 1));
}

#[test]
fn descendant_whose_name_is_cut_inside_a_letter_ends_with_the_job() {
    // The kernel keeps 15 bytes of a name. `setsid` keeps the harness from ending it for us.
    let script = "ln -s \"$(command -v sh)\" симуляция; mkfifo ready; \
        setsid ./симуляция -c 'echo >ready; sleep 60; :' & read line <ready; echo $!";
    let scratch = Scratch::new();
    assert_ended(&halyard("run sh -c").arg(script).current_dir(&*scratch).run().succeeded());
}

#[test]
fn job_ends_in_order_when_nobody_reads_its_errors() {
    let mut run = halyard("run sh -c");
    let output = with_unread_stderr(run.arg("setsid sleep 60 & echo $!; exit 7")).run();
    assert_eq!(output.status.code(), Some(7), "{output}");
    assert_ended(&output);
}

#[test]
fn abort_keeps_its_status_when_other_ranks_catch_the_signal_that_ends_them() {
    let script = "trap 'exit 143' TERM; echo cmd=barrier_in >&$PMI_FD; read <&$PMI_FD; \
        [ $HALYARD_RANK = 1 ] || echo cmd=abort exitcode=3 >&$PMI_FD; sleep 600 & wait";
    let output = halyard("run -n 2 bash -c").arg(script).run();
    assert_eq!(output.status.code(), Some(3), "{output}");
}

/// Yama puts the same check on `mem` as on cross-memory attach.
#[test]
fn ranks_may_read_each_other_wherever_a_parent_may_read_its_child() {
    let child = Command::new("sleep").arg("600").start();
    if let Err(cause) = File::open(format!("/proc/{}/mem", child.pid())) {
        skip!("this machine lets no process read another: {cause}");
    }
    let script = "set -e; meet() { echo cmd=barrier_in >&$PMI_FD; read <&$PMI_FD; }; \
        echo $$ >$HALYARD_RANK; meet; true </proc/$(<0)/mem </proc/$(<1)/mem; meet";
    let scratch = Scratch::new();
    halyard("run -n 2 bash -c").arg(script).current_dir(&*scratch).run().succeeded();
}
