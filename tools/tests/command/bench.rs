//! `halyard bench`. Its figures are checked for sense, never for speed.

use std::fs;

use halyard_tests::{Run, Scratch, Stats};
use serde_json::Value;

use crate::{HALYARD, halyard};

#[test]
fn every_test_moves_messages_and_gives_figures_and_a_plot() {
    let scratch = Scratch::new();
    let mut bench = halyard(
        "bench --json --plot plot.svg --milliseconds 1 --tests latency,bandwidth,posted,unexpected \
         --sizes 1,100,1M --depths 500",
    );
    let output = bench.current_dir(&*scratch).env("HALYARD_STATS", &*scratch).run().succeeded();
    let results: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(results["backend"], "shm");
    assert_eq!(results["bandwidth"][2]["size"], 1 << 20);
    assert_eq!(results["posted"][0]["depth"], 500);
    for (test, count) in [("latency", 3), ("bandwidth", 3), ("posted", 1), ("unexpected", 1)] {
        let points = results[test].as_array().unwrap().iter();
        let timed = points.filter(|point| point["seconds_per_message"].as_f64() > Some(0.0));
        assert_eq!(timed.count(), count, "{output}");
    }
    Stats::read(&scratch).assert_carried("shm", 3000);
    assert!(fs::read_to_string(scratch.join("plot.svg")).unwrap().contains("shm: bandwidth, GB/s"));
}

#[test]
fn it_runs_on_the_two_ranks_that_a_launcher_gives_it() {
    let launch = |ranks| {
        let arguments = [ranks, HALYARD, "bench", "--sizes", "8..16", "--milliseconds", "1"];
        halyard("run -n").args(arguments).run()
    };
    let output = launch("2").succeeded();
    let rows: Vec<_> = output.stdout.lines().filter(|line| line.starts_with('|')).collect();
    assert!(rows.len() == 4 && rows[3].starts_with("| 16 B"), "{output}");
    launch("3").failed_with("takes 2 ranks, not 3");
}

#[test]
fn bad_options_are_refused_before_anything_runs() {
    halyard("bench --sizes 8,huge").run().failed_with("--sizes: \"huge\" is not a size");
    halyard("bench --sizes 1T").run().failed_with("--sizes: the most is 1 GiB");
    halyard("bench --plot out.png").run().failed_with("should end in .svg");
}

#[test]
fn unexpected_messages_are_measured_where_each_send_waits_for_its_receive() {
    let mut bench = halyard("bench --json --tests unexpected --depths 10 --milliseconds 1");
    let output = bench.env("HALYARD_SHM_EAGER_LIMIT", "0").run().succeeded();
    assert!(output.stdout.contains("seconds_per_message"), "{output}");
}
