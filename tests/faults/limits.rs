//! Stated limits refuse at once, and say what they are.

use std::process::Command;

use halyard_tests::Run;

use crate::{c_program, talk};

#[test]
fn sizes_iovecs_and_addresses_past_their_limits_are_refused_by_name() {
    let mut command = Command::new(c_program("tests/faults/limits.c"));
    assert_eq!(command.env("HALYARD_BACKENDS", "self").run().succeeded().stdout, "passed\n");
}

#[test]
fn socket_directory_that_is_too_long_or_absent_is_named() {
    for directory in [format!("/tmp/{}", "x".repeat(100)), "/no/such/place".into()] {
        let settings = [("BACKENDS", "shm"), ("SOCKET_DIR", &directory)];
        let error = talk::try_open(&settings).unwrap_err().to_string();
        assert!(error.contains(&directory) && error.contains("HALYARD_SOCKET_DIR"), "{error}");
    }
}
