//! `halyard run`: where it puts ranks, how it ends a job, and that it leaves nothing behind.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use halyard_tests::{DEADLINE, Output, Run, halyard, skip};
use nix::sys::signal::{Signal, kill};

use crate::job::{Job, Launcher, Reach, program, slurm_obstacle};

fn shell(ranks: usize, script: &str) -> Command {
    let mut command = halyard();
    command.args(["run", "-n", &ranks.to_string(), "sh", "-c", script]);
    command
}

/// Runs three ranks, of which rank 1 does `deed` and the others are PEs that await it.
fn with_stray_rank(deed: &str) -> Output {
    let script = format!("[ $HALYARD_RANK = 1 ] && {deed}; exec {}", program("misuse").display());
    shell(3, &script).run()
}

fn is_running(process: &str) -> bool {
    // A zombie has no program, and whoever adopted it may be slow to clear it away.
    Path::new("/proc").join(process).join("exe").exists()
}

#[test]
fn a_failing_rank_is_named_and_gives_the_job_its_status() {
    for (deed, message, status) in [
        ("exit 7", "rank 1 exited with status 7", 7),
        ("kill -KILL $$", "rank 1 was killed by SIGKILL", 137),
        ("exit 0", "rank 1 exited while other ranks wait for it", 1),
        ("{ bash -c 'echo hello >&$PMI_FD'; sleep 600; }", "rank 1 sent \"hello\"", 1),
    ] {
        assert_eq!(with_stray_rank(deed).failed_with(message).status.code(), Some(status));
    }
}

#[test]
fn a_signal_reaches_every_rank() {
    let script = "trap 'echo caught; exit 0' USR1; echo ready $HALYARD_RANK; sleep 600 & wait $!";
    let mut running = shell(2, script).start();
    running.wait_for_line("ready 0");
    running.wait_for_line("ready 1");
    kill(running.pid(), Signal::SIGUSR1).unwrap();
    assert_eq!(running.finish_within(DEADLINE).succeeded().stdout.matches("caught").count(), 2);
}

#[test]
fn no_descendant_outlives_the_job_even_if_it_ignores_signals_and_leaves_the_session() {
    let mut running = shell(1, "trap '' TERM INT; setsid sleep 600 & echo left $!; wait").start();
    let line = running.wait_for_line("left");
    kill(running.pid(), Signal::SIGINT).unwrap();
    kill(running.pid(), Signal::SIGTERM).unwrap();
    running.finish_within(DEADLINE).failed_with("again; ending the job");
    assert!(!is_running(line.trim_start_matches("left ")));
}

#[test]
fn ranks_die_with_a_launcher_that_is_killed() {
    let mut running = shell(1, "echo rank $$; exec sleep 600").start();
    let (line, start) = (running.wait_for_line("rank"), Instant::now());
    kill(running.pid(), Signal::SIGKILL).unwrap();
    while is_running(line.trim_start_matches("rank ")) {
        assert!(start.elapsed() < DEADLINE, "{line} is still running");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn pinned_ranks_get_a_processor_each() {
    let ranks = thread::available_parallelism().unwrap().get().min(4);
    let mut command = halyard();
    command.args(["run", "--pin", "-n", &ranks.to_string()]);
    let output = command.args(["grep", "Cpus_allowed_list", "/proc/self/status"]).run().succeeded();
    let lists: BTreeSet<_> = output.stdout.lines().collect();
    assert!(lists.len() == ranks && !output.stdout.contains([',', '-']), "{output}");
}

#[test]
fn a_job_of_48_pes_runs() {
    Job::local(48).pass(&program("collectives"), &["long_arrays_reduce_in_place"]);
}

#[test]
fn srun_with_no_way_to_meet_is_an_error_and_not_several_jobs() {
    if let Some(obstacle) = slurm_obstacle() {
        skip!("{obstacle}");
    }
    let job = Job::new(Launcher::Slurm("none"), 2, Reach::Mapped);
    job.run(program("misuse"), &[]).output.failed_with("add --mpi=pmi2");
}
