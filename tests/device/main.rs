//! The `device` suite: the API for CUDA kernels, with no GPU. The kit's `run` has the tests with one.

mod compilers;
mod program;

use std::process::Command;

use halyard_tests::{Mpi, Output, Run, Via, compile, halyard, require, standin};
use program::{FAULTS, OPERATIONS, built, library_flags, pass, program};

fn over_tcp(command: &mut Command) -> &mut Command {
    command.env("HALYARD_BACKENDS", "self,tcp").env("HALYARD_TCP_INTERFACES", "lo")
}

#[test]
fn operations_go_directly_between_local_ranks() {
    let stats =
        pass(&mut program("operations", "direct,proxy", "--fork 3 --route direct"), 3, OPERATIONS);
    assert!(stats.bytes_sent("shm") < 100_000, "{stats:?}");
}

#[test]
fn proxy_carries_operations_over_shm() {
    let stats = pass(&mut program("operations", "proxy", "--fork 4 --route proxy"), 4, OPERATIONS);
    assert!(stats.bytes_sent("shm") > 10 << 20, "{stats:?}");
}

#[test]
fn proxy_carries_operations_over_tcp() {
    let stats = pass(
        over_tcp(&mut program("operations", "proxy", "--fork 2 --route proxy")),
        2,
        OPERATIONS,
    );
    assert!(stats.bytes_sent("tcp") > 10 << 20, "{stats:?}");
}

#[test]
fn signals_and_atomics_add_up_across_routes() {
    let arguments = "--fork 4 --last HALYARD_DEVICE_ROUTES=proxy --route proxy";
    pass(&mut program("operations", "direct,proxy", arguments), 4, OPERATIONS);
}

#[test]
fn ranks_share_a_process() {
    pass(&mut program("operations", "direct", "--threads 2 --route direct"), 2, OPERATIONS);
}

#[test]
fn posters_wait_for_room_in_a_tiny_ring() {
    let mut command = program("operations", "proxy", "--threads 2 --route proxy");
    pass(command.env("HALYARD_DEVICE_RING_SLOTS", "16"), 2, OPERATIONS);
}

#[test]
fn proxy_reaches_gpu_memory_by_copies_that_end_late() {
    // Each has its own deadline, since the stand-in is slow on a loaded machine.
    let operations = "transfers registered values tickets signals barriers flood";
    let faults = "silent_peer aborted bad_host_calls";
    for (name, cases) in [("operations", operations), ("faults", faults), ("flat", "thread")] {
        for case in cases.split(' ') {
            let mut command = program(name, "proxy", &format!("--fork 2 --route proxy {case}"));
            command.env("LD_LIBRARY_PATH", standin::cuda()).env("LD_PRELOAD", "libcuda.so.1");
            pass(&mut command, 2, 1);
        }
    }
}

#[test]
fn flat_functions_mirror_the_templates() {
    for route in ["direct", "proxy"] {
        pass(&mut program("flat", route, &format!("--fork 2 --route {route}")), 2, 1);
    }
}

#[test]
fn failed_calls_are_explained_and_leave_the_communicator_usable() {
    for route in ["direct", "proxy"] {
        pass(&mut program("faults", route, &format!("--fork 3 --route {route}")), 3, FAULTS);
    }
}

#[test]
fn killed_peer_ends_waits_and_the_others_go_on() {
    for route in ["direct", "proxy"] {
        pass(&mut program("faults", route, "--fork 3 killed_peer"), 2, 1);
    }
    pass(over_tcp(&mut program("faults", "proxy", "--fork 3 killed_peer")), 2, 1);
}

#[test]
fn wait_for_room_behind_a_stopped_peer_times_out() {
    pass(&mut program("faults", "proxy", "--fork 2 stopped_peer"), 2, 1);
}

#[test]
fn ranks_come_from_mpirun() {
    require!(Mpi::OpenMpi4);
    let mut launcher = Mpi::OpenMpi4.job(Via::Stock, 2).into_command();
    pass(launcher.arg(built("operations")).args(["--route", "direct", "barriers"]), 2, 1);
}

/// Runs three ranks on the stand-in's two GPUs.
fn on_gpus(settings: &[(&str, &str)]) -> Output {
    let mut launcher = halyard();
    launcher.args(["run", "-n", "3"]).arg(compile(
        Command::new("cc"),
        "tests/device/gpus.c",
        &library_flags(),
    ));
    launcher.env("LD_LIBRARY_PATH", standin::cuda()).envs(settings.iter().copied()).run()
}

#[track_caller]
fn assert_routes(output: Output, lines: [&str; 3]) -> Output {
    let output = output.succeeded();
    assert!(lines.iter().all(|line| output.stdout.contains(line)), "{output}");
    output
}

#[test]
fn routes_follow_what_each_gpu_can_reach() {
    assert_routes(
        on_gpus(&[]),
        [
            "0 on GPU 0: direct direct direct",
            "1 on GPU 1: direct direct direct",
            "2 on GPU 0: direct direct direct",
        ],
    );
    assert_routes(
        on_gpus(&[("STANDIN_PEER_ACCESS", "0")]),
        [
            "0 on GPU 0: direct proxy direct",
            "1 on GPU 1: proxy direct proxy",
            "2 on GPU 0: direct proxy direct",
        ],
    );
}

#[test]
fn refused_mapping_falls_to_the_proxy_and_says_why() {
    let refused = ("STANDIN_FAIL", "cuIpcOpenMemHandle_v2");
    let output = assert_routes(
        on_gpus(&[refused]),
        [": direct proxy proxy", ": proxy direct proxy", ": proxy proxy direct"],
    );
    assert_eq!(output.stderr.matches("kernels take a slower route").count(), 3, "{output}");
    on_gpus(&[refused, ("HALYARD_DEVICE_ROUTES", "direct")])
        .failed_with("add proxy to HALYARD_DEVICE_ROUTES");
}

#[test]
fn processes_that_share_a_gpu_without_mps_are_warned() {
    let output = on_gpus(&[("STANDIN_MPS", "0")]).succeeded();
    assert_eq!(output.stderr.matches("share a GPU without MPS").count(), 2, "{output}");
}

#[test]
fn failed_allocation_names_the_drivers_call() {
    on_gpus(&[("STANDIN_FAIL", "cuMemAlloc_v2")]).failed_with("cuMemAlloc_v2 gave");
}

/// Two ranks in a case of `endings.c`.
fn ending(case: &str) -> Command {
    let program = compile(Command::new("cc"), "tests/device/endings.c", &library_flags());
    let mut launcher = halyard();
    launcher.args(["run", "-n", "2"]).arg(program).arg(case).env("HALYARD_DEVICE_ROUTES", "proxy");
    launcher
}

#[test]
fn forked_child_closes_at_once_and_aborts_nothing_of_its_parents() {
    ending("forked_child").run().succeeded();
}

#[test]
fn close_does_not_pass_for_another_ranks_barrier() {
    ending("early_close").run().succeeded();
}

#[test]
fn stopped_proxy_is_named_by_later_calls_and_outlasts_recovery() {
    let mut command = ending("stopped_proxy");
    command.env("LD_LIBRARY_PATH", standin::cuda()).env("STANDIN_FAIL", "cuStreamBatchMemOp_v2");
    command.env("HALYARD_CLOSE_TIMEOUT", "1s").run().succeeded();
}
