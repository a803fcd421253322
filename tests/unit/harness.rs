//! The test helpers themselves: a broken one would let every other test pass or hang.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, panic, thread};

use halyard_tests::{DEADLINE, Run, Scratch, repository};

#[test]
fn deadline_kills_descendants_in_other_process_groups() {
    let script = "setsid sh -c 'echo $$; exec sleep 600' & wait";
    let mut running = Command::new("sh").args(["-c", script]).start();
    let status = format!("/proc/{}/status", running.wait_for_line(""));
    let late = panic::catch_unwind(|| running.finish_within(Duration::ZERO)).unwrap_err();
    assert!(late.downcast_ref::<String>().unwrap().contains("timed out"));
    let start = Instant::now();
    while fs::read_to_string(&status).is_ok_and(|status| !status.contains("zombie")) {
        assert!(start.elapsed() < DEADLINE, "the descendant lives on");
        thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn totals_count_skipped_tests_and_broken_suites() {
    let scratch = Scratch::new();
    let rules = "suite-good:\n\
        \t@echo 'skipped: idle: no such device'; echo 'test idle ... ok'\n\
        \t@echo 'test result: ok. 5 passed; 0 failed; 1 ignored; 0 measured'\n\
        suite-broken:\n\t@false\n";
    fs::write(scratch.join("Makefile"), rules).unwrap();
    let run = |suites: &[&str]| {
        Command::new(repository("tools/run-suites.sh")).args(suites).current_dir(&*scratch).run()
    };
    let good = run(&["good"]).succeeded();
    assert!(good.stdout.ends_with("\n4 passed, 0 failed, 2 skipped\n"), "{good}");
    assert!(!good.stdout.contains("idle ... ok"), "{good}");
    let broken = run(&["broken", "good"]);
    assert!(broken.stdout.ends_with("\n4 passed, 1 failed, 2 skipped\n"), "{broken}");
    assert!(!broken.status.success());
}
