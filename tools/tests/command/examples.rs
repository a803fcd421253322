//! The library's examples, and what they show of whole jobs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use halyard_tests::{Run, Scratch, Stats, skip};

use crate::{HALYARD, halyard};

/// `cargo test --workspace` builds them beside the command.
fn built(name: &str) -> Option<PathBuf> {
    Some(Path::new(HALYARD).with_file_name("examples").join(name)).filter(|path| path.exists())
}

macro_rules! example {
    ($name:literal) => {
        match built($name) {
            Some(path) => path,
            None => skip!("the example {} is not built; test the whole workspace", $name),
        }
    };
}

#[test]
fn ring_of_256_ranks_takes_at_most_2_mib_of_shared_memory_each() {
    let (ring, stats) = (example!("ring"), Scratch::new());
    let output =
        halyard("run -n 256").arg(ring).arg("10").env("HALYARD_STATS", &*stats).run().succeeded();
    assert_eq!((&*output.stdout, &*output.stderr), ("2560 hops among 256 ranks\n", ""));
    let stats = Stats::read(&stats);
    assert_eq!((stats.0.len(), stats.messages_sent("shm")), (256, 2560));
    assert!((1..=256 * (2 << 20)).contains(&stats.sum("/backends/shm/shared_bytes")));
}

/// It counts processor time, which load on the machine does not change. A rank that kept its core
/// would use a whole time slice, of 750 microseconds or more, for each hop.
#[test]
fn ranks_that_outnumber_cores_do_not_spin_out_their_time_slices() {
    let ring = example!("ring");
    let allowed = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = allowed.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let first: u32 = allowed.trim().split([',', '-']).next().unwrap().parse().unwrap();
    for cores in [format!("{first}"), format!("{first},{}", first + 1)] {
        let script = "TIMEFORMAT='%U %S'; time taskset -c \"$@\"";
        let mut command = Command::new("bash");
        command.args(["-c", script, "-", &cores, HALYARD, "run", "-n", "8"]).arg(&ring).arg("2000");
        let output = command.env("LC_ALL", "C").run().succeeded();
        assert_eq!(output.stdout, "16000 hops among 8 ranks\n");
        let seconds = output.stderr.split_whitespace().map(|time| time.parse::<f64>().unwrap());
        let per_hop = Duration::from_secs_f64(seconds.sum()) / 16_000;
        assert!(per_hop < Duration::from_micros(200), "a hop on cores {cores} used {per_hop:?}");
    }
}

#[test]
fn server_with_no_launcher_answers_clients_in_turn() {
    let program = example!("client_server");
    let mut server = Command::new(&program).start();
    let address = server.wait_for_line("serving at ").replace("serving at ", "");
    for text in ["one", "two", "three"] {
        let answer = Command::new(&program).args([&address, text]).run().succeeded().stdout;
        assert_eq!(answer.trim(), text.to_uppercase());
    }
}

#[test]
fn tokio_task_selects_between_messages_and_a_timer() {
    let output = Command::new(example!("tokio_select")).run().succeeded();
    let (ticks, words): (Vec<_>, Vec<_>) = output.stdout.lines().partition(|&line| line == "tick");
    assert!(ticks.len() >= 3 && words == ["one", "two", "three"], "{output}");
}
