//! The real library's variables.

use std::fs;

use halyard_config::psm2::{ALIASES, MEANINGLESS};
use halyard_tests::{Run, halyard, repository, staged};
use serde_json::Value;

use crate::{program, require_psm2};

fn config(variables: &[(&str, &str)]) -> Value {
    let output = halyard().args(["config", "--json"]).envs(variables.iter().copied()).run();
    serde_json::from_str(&output.succeeded().stdout).unwrap()
}

/// A variable, a value, and what that gives each of its settings.
const EXAMPLES: &[(&str, &str, &str)] = &[
    ("PSM2_DEVICES", "shm", "self,shm"),
    ("PSM2_DEVICES", "self,hfi", "^shm"),
    ("PSM2_DEVICES", "self,shm,hfi", "all"),
    ("PSM2_MEMORY", "large", "1G"),
    ("PSM2_MQ_RNDV_SHM_THRESH", "16000", "16000"),
    ("PSM2_MQ_RNDV_HFI_THRESH", "4294967295", "8M"),
    ("PSM2_KASSIST_MODE", "none", "no"),
    ("PSM2_CUDA", "0", "no"),
    ("PSM2_CUDA_THRESH_RNDV", "32768", "32K"),
    ("PSM2_CUDA_MEMCACHE_ENABLED", "0", "0"),
    ("PSM_CUDA_BOUNCEBUFFERS_MAX", "256", "256M"),
    ("PSM2_GPUDIRECT", "0", "no"),
    ("PSM2_GDRCOPY", "0", "0"),
    ("PSM2_GDRCOPY_THRESH_SEND", "32", "32"),
    ("PSM2_GDRCOPY_THRESH_RECV", "64000", "64000"),
    ("PSM2_RCVTHREAD", "1", "yes"),
    ("PSM2_MULTIRAIL", "0", "1"),
    ("PSM2_CONNECT_TIMEOUT", "300", "300s"),
    ("PSM2_TRACEMASK", "0x3", "debug"),
    ("PSM2_VERBOSE_ENV", "2", "info"),
    ("PSM2_IDENTIFY", "1", "info"),
    ("PSM2_MQ_PRINT_STATS", "-1", "."),
];

#[test]
fn each_alias_sets_its_settings() {
    for alias in ALIASES {
        let examples: Vec<_> = EXAMPLES.iter().filter(|example| example.0 == alias.name).collect();
        assert!(!examples.is_empty(), "{} has no example", alias.name);
        for &(name, value, expected) in examples {
            let all = config(&[(name, value)]);
            for setting in alias.settings.iter().map(|setting| &all[format!("HALYARD_{setting}")]) {
                assert_eq!(setting["value"], expected, "{name}");
                assert!(setting["origin"].as_str().unwrap().starts_with(name), "{setting}");
            }
        }
    }
}

#[test]
fn setting_wins_over_its_alias() {
    let all = config(&[("PSM2_DEVICES", "self,shm"), ("HALYARD_BACKENDS", "self,tcp")]);
    assert_eq!(all["HALYARD_BACKENDS"]["value"], "self,tcp");
}

#[test]
fn variables_with_no_meaning_are_listed() {
    let variables = [("PSM2_MQ_RECVREQS_MAX", "9"), ("PSM2_MEMROY", "big"), ("PSM2_MEMORY", "min")];
    let printed = halyard().arg("config").envs(variables).run().succeeded().stdout;
    let listed = variables.map(|(name, _)| printed.contains(&format!("{name} has no meaning")));
    assert_eq!(listed, [true, true, false], "{printed}");
}

#[test]
fn bad_value_fails_psm2_init_and_is_named() {
    require_psm2!();
    let mut command = std::process::Command::new(program("life"));
    command.arg("threads").env("LD_LIBRARY_PATH", staged("lib/halyard/psm2"));
    command.env("PSM2_MEMORY", "lots").run().failed_with("PSM2_MEMORY: bad value \"lots\"");
}

#[test]
fn manual_lists_every_variable() {
    let page = fs::read_to_string(repository("docs/psm2.md")).unwrap();
    let row = |name| {
        page.lines().find(|line| line.starts_with('|') && line.contains(&format!("`{name}`")))
    };
    for alias in ALIASES {
        let row = row(alias.name).unwrap_or_default();
        assert!(alias.settings.iter().all(|setting| row.contains(setting)), "{}", alias.name);
    }
    for name in MEANINGLESS.iter().flat_map(|(names, _)| *names) {
        assert!(row(name).is_some(), "{name}");
    }
}
