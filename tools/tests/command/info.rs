//! `halyard info`.

use halyard_tests::Run;
use serde_json::{Value, json};

use crate::halyard;

fn backends(environment: &[(&str, &str)]) -> Value {
    let output = halyard("info --json").envs(environment.to_vec()).run().succeeded();
    serde_json::from_str::<Value>(&output.stdout).unwrap()["backends"].take()
}

#[test]
fn protocols_follow_the_settings_to_the_byte() {
    let found = backends(&[
        ("HALYARD_BACKENDS", "shm,self"),
        ("HALYARD_SHM_EAGER_LIMIT", "1000"),
        ("HALYARD_SHM_CMA", "no"),
    ]);
    let ladder = json!([
        { "from_bytes": 0, "protocol": "eager" },
        { "from_bytes": 1001, "protocol": "stream" },
    ]);
    assert_eq!((&found[0]["name"], &found[0]["protocols"]), (&json!("shm"), &ladder));
    assert_eq!((&found[1]["name"], &found[1]["usable"]), (&json!("self"), &json!(true)));
    assert_eq!(found[2]["reason"], "HALYARD_BACKENDS leaves it out");
}

#[test]
fn backend_that_fails_comes_with_the_cause() {
    let found =
        backends(&[("HALYARD_BACKENDS", "shm"), ("HALYARD_SOCKET_DIR", "/dev/null/sockets")]);
    assert_eq!(found[0]["usable"], false);
    assert!(found[0]["reason"].as_str().unwrap().contains("/dev/null/sockets"), "{found}");
}

#[test]
fn misspelt_backend_is_an_error_that_offers_the_nearest() {
    let output = halyard("info").env("HALYARD_BACKENDS", "smh").run();
    output.failed_with("HALYARD_BACKENDS: no backend \"smh\"; did you mean \"shm\"?");
}

#[test]
fn probe_that_runs_out_of_time_names_the_setting() {
    let mut info = halyard("info");
    let output = info.env("HALYARD_BACKENDS", "self").env("HALYARD_CONNECT_TIMEOUT", "0").run();
    assert!(output.stdout.contains("did not come within HALYARD_CONNECT_TIMEOUT"), "{output}");
}
