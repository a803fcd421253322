//! What has no counterpart on the real library: the cases of `life.c`, bugs, and GPU buffers.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use halyard_tests::{Report, compile, standin};

use crate::{on_halyard, program, require_psm2, run};

fn case(name: &str, backend: &str) -> Report {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| program("life"));
    run(on_halyard().arg(&*PROGRAM).arg(name).env("HALYARD_BACKENDS", format!("self,{backend}")))
}

/// Checks that the case passes on each backend with nothing to say.
fn passes(name: &str, messages: u64) {
    require_psm2!();
    for backend in ["shm", "tcp"] {
        let Report { output, stats } = case(name, backend).succeeded();
        assert!(output.complaints().is_empty(), "{output}");
        stats.assert_carried(backend, messages);
    }
}

/// Checks that the case passes, and that the log explains its errors.
fn explains(name: &str, causes: &[&str]) {
    require_psm2!();
    let output = case(name, "shm").output.succeeded();
    assert!(causes.iter().all(|cause| output.stderr.contains(cause)), "{output}");
}

#[test]
fn ranks_of_another_job_are_refused() {
    explains("wrong_job", &["secret"]);
}

#[test]
fn connect_disconnect_and_close_keep_their_timeouts() {
    explains("timeouts", &["did not answer", "had not left", "were not received"]);
}

#[test]
fn bad_arguments_are_errors_that_name_them() {
    explains("misuse", &["was freed", "`dest` is null", "`rtag` is null", "the limits are"]);
}

#[test]
fn disconnected_peer_can_be_connected_again() {
    passes("reconnection", 4);
}

#[test]
fn message_of_a_peer_that_closed_before_our_connect_arrives() {
    passes("early_close", 1);
}

#[test]
fn endpoints_of_one_process_are_independent() {
    passes("several_endpoints", 6);
}

#[test]
fn threads_may_share_a_queue() {
    passes("threads", 2400);
}

#[test]
fn send_stores_its_request_before_another_thread_can_find_it() {
    passes("handover", 2);
}

#[test]
fn active_messages_keep_their_order_and_complete_after_their_handler() {
    passes("active_flood", 1200);
}

#[test]
fn receive_thread_serves_a_program_that_makes_no_calls() {
    passes("receive_thread", 2);
}

#[test]
fn counters_and_queries_follow_the_threshold_of_a_psm2_variable() {
    explains("counters_and_queries", &[]);
}

#[test]
fn dead_peer_fails_what_needs_it_and_the_default_handler_exits() {
    require_psm2!();
    for backend in ["shm", "tcp"] {
        let output = case("death", backend).output.failed_with("pid ");
        assert!(output.stdout == "passed\n" && output.status.code() == Some(255), "{output}");
    }
}

#[test]
fn panic_is_an_internal_error_that_goes_to_the_handler() {
    require_psm2!();
    // With `-rdynamic`, the program's clock takes the place of the C library's.
    let program = compile(Command::new("cc"), "tests/psm2/bug.c", &["-rdynamic", "-lpsm2"]);
    let Report { output, stats } = run(on_halyard().arg(&program)).succeeded();
    assert!(output.stderr.contains("panicked"), "{output}");
    stats.assert_carried("shm", 2);
    let output = run(on_halyard().arg(&program).arg("fatal")).output;
    assert_eq!(output.failed_with("a bug in Halyard").status.code(), Some(255));
}

#[test]
fn gpu_buffers_are_sent_and_received() {
    require_psm2!();
    let libraries = standin::cuda();
    let flags =
        [&standin::cuda_headers(), &format!("-L{}", libraries.display()), "-lcuda", "-lpsm2"];
    let program = compile(Command::new("cc"), "tests/psm2/gpu.c", &flags);
    for (backend, path) in [("shm", "ipc"), ("tcp", "bounce")] {
        let mut command = on_halyard();
        command.arg(&program).env("LD_LIBRARY_PATH", libraries).env("PSM2_CUDA", "1");
        let stats =
            run(command.env("HALYARD_BACKENDS", format!("self,{backend}"))).succeeded().stats;
        stats.assert_carried(backend, 32);
        assert!(stats.sum(&format!("/cuda/{path}_bytes")) > 6 << 20, "{stats:?}");
    }
}
