//! One binary runs on both libraries, and must print the same.

use std::path::Path;

use halyard_tests::{Output, Run, halyard};

use crate::{on_halyard, program, require_psm2, run};

/// Each rank's lines, in its order. They start with the rank.
fn transcript(output: &Output) -> Vec<&str> {
    let mut lines: Vec<_> = output.stdout.lines().collect();
    lines.sort_by_key(|line| line.chars().next());
    lines
}

/// Runs the program on the real library, and on Halyard's over each backend. Gives what it printed.
fn assert_alike(program: &Path, argument: &str, backends: &[&str], messages: u64) -> String {
    let mut real = halyard();
    real.args(["with-adapter", "--"]).arg(program).arg(argument).env("PSM2_DEVICES", "self,shm");
    let real = real.env_remove("LD_LIBRARY_PATH").run().succeeded();
    for backend in backends {
        let mut ours = on_halyard();
        ours.arg(program).arg(argument).env("HALYARD_BACKENDS", format!("self,{backend}"));
        let ours = run(&mut ours).succeeded();
        ours.stats.assert_carried(backend, messages);
        let (expected, seen) = (transcript(&real), transcript(&ours.output));
        let differences: Vec<_> =
            expected.iter().zip(&seen).filter(|(a, b)| a != b).take(9).collect();
        assert!(expected == seen, "{argument} on {backend}, real then ours: {differences:#?}");
    }
    real.stdout
}

#[test]
fn random_sequences_give_the_real_librarys_results() {
    require_psm2!();
    let program = program("sequences");
    let run = |seed: u32| assert_alike(&program, &seed.to_string(), &["shm", "tcp"], 200);
    let printed: String = (1..=4).map(run).collect();
    let kinds = ["probe 0", "probe 60", "cancelled", "received: error 61", "active from", "sent"];
    for kind in kinds {
        assert!(printed.matches(kind).count() >= 20, "the sequences hardly have {kind:?}");
    }
}

#[test]
fn other_calls_return_the_real_librarys_codes() {
    require_psm2!();
    assert!(assert_alike(&program("calls"), "", &["shm"], 2).lines().count() > 150);
}
