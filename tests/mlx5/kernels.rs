//! The route itself, with CPU threads for kernels: the device API's tests, and those of `queues.cu`.

use std::process::Command;

use halyard_tests::connectx::Fabric;
use halyard_tests::{Output, Run};

use crate::program::{FAULTS, OPERATIONS, pass, program};

const QUEUES: &str = "../mlx5/queues";

/// `settings` are words such as `DEPTH=256`, for `HALYARD_MLX5_DEPTH`.
fn on(fabric: &Fabric, settings: &str, name: &'static str, arguments: &str) -> Command {
    let mut command = program(name, "mlx5", arguments);
    command.envs(fabric.variables()).env("HALYARD_BACKENDS", "self,shm");
    for (name, value) in settings.split(' ').filter_map(|setting| setting.split_once('=')) {
        command.env(format!("HALYARD_MLX5_{name}"), value);
    }
    command
}

fn operations(switches: &str, settings: &str) -> Fabric {
    let fabric = Fabric::new(switches);
    let stats =
        pass(&mut on(&fabric, settings, "operations", "--fork 2 --route mlx5"), 2, OPERATIONS);
    assert!(fabric.count("requests") > 1000 && stats.bytes_sent("shm") < 1 << 20, "{stats:?}");
    fabric
}

#[test]
fn operations_over_rc_with_either_doorbell() {
    assert_eq!(operations("", "TRANSPORT=rc DOORBELL=gpu").count("dc_requests"), 0);
    operations("roce,big_endian,no_dedicated_uar", "TRANSPORT=rc DOORBELL=host DEPTH=256");
}

#[test]
fn operations_over_dc_with_either_doorbell_and_either_address_vector() {
    for (switches, doorbell) in [("", "gpu"), ("roce", "host")] {
        let fabric = operations(switches, &format!("TRANSPORT=dc DOORBELL={doorbell} DEPTH=256"));
        assert!(fabric.count("dc_requests") > 1000);
    }
}

#[test]
fn transfers_are_split_at_chunks_and_followed_by_dumps() {
    assert!(
        operations("no_compact_av", "TRANSPORT=dc CHUNK=64K ALWAYS_DUMP=yes").count("dumps") > 100
    );
}

#[test]
fn signals_follow_their_data_across_queues_and_nics() {
    operations("devices=2,delay_us=20", "NICS=2 SHARED_QUEUES=3 EXCLUSIVE_QUEUES=2");
    operations("", "TRANSPORT=dc SHARED_QUEUES=2 EXCLUSIVE_QUEUES=3");
}

#[test]
fn signals_and_atomics_add_up_with_those_of_direct_ranks() {
    let (fabric, arguments) =
        (Fabric::new(""), "--fork 3 --last HALYARD_DEVICE_ROUTES=mlx5 --route mlx5");
    pass(
        on(&fabric, "", "operations", arguments).env("HALYARD_DEVICE_ROUTES", "direct,mlx5"),
        3,
        OPERATIONS,
    );
}

#[test]
fn failed_calls_are_explained_and_a_killed_peer_ends_waits() {
    for transport in ["TRANSPORT=rc", "TRANSPORT=dc"] {
        pass(&mut on(&Fabric::new(""), transport, "faults", "--fork 3 --route mlx5"), 3, FAULTS);
        pass(&mut on(&Fabric::new(""), transport, "faults", "--fork 3 killed_peer"), 2, 1);
    }
}

/// Runs cases of `queues.cu` in each transport, with queues as small as they come.
fn queues(settings: &str, ranks: usize, cases: &str) {
    for (switches, mode) in
        [("", "TRANSPORT=rc DOORBELL=gpu"), ("roce", "TRANSPORT=dc DOORBELL=host")]
    {
        let (fabric, settings) = (Fabric::new(switches), format!("DEPTH=256 {mode} {settings}"));
        let mut command =
            on(&fabric, &settings, QUEUES, &format!("--fork {ranks} --route mlx5 {cases}"));
        pass(&mut command, ranks, cases.split(' ').count());
    }
}

#[test]
fn crowd_on_a_small_queue_passes_the_16_bit_wrap() {
    queues("", 1, "crowd adjacent_stores");
}

#[test]
fn posters_wait_for_a_paused_nic_or_give_up_in_time() {
    queues("", 2, "paused");
    queues("", 1, "stalled abandoned_fetch");
}

#[test]
fn doorbells_are_batched_and_idle_queues_unlisted() {
    queues("", 1, "batched");
}

#[test]
fn error_completion_ends_waits_and_names_peer_and_syndrome() {
    queues("", 2, "error_completion");
}

/// The case expects stale data without them, which shows that the model does hold writes back.
#[test]
fn dumps_make_late_writes_visible() {
    queues("ALWAYS_DUMP=yes", 2, "late_writes");
    queues("ALWAYS_DUMP=no", 2, "late_writes");
}

/// The first `deaf` queues of each rank hear no doorbell.
fn with_deaf_nic(deaf: usize, timeout: &str, routes: &str, route: &str) -> Output {
    let (fabric, timeout) =
        (Fabric::new(&format!("deaf={deaf}")), format!("CHECK_TIMEOUT={timeout}"));
    let mut command =
        on(&fabric, &timeout, "operations", &format!("--fork 2 --route {route} barriers"));
    command.env("HALYARD_DEVICE_ROUTES", routes).run()
}

#[test]
fn ignored_doorbell_is_caught_at_start_up() {
    let why = "a put from mlx5_0:1 to itself did not complete in";
    for (deaf, timeout, route, then) in
        [(1, "5s", "mlx5", "rung by a host thread"), (9, "100ms", "proxy", "use the proxy")]
    {
        let output = with_deaf_nic(deaf, timeout, "mlx5,proxy", route).succeeded();
        assert!(output.stderr.contains(why) && output.stderr.contains(then), "{output}");
    }
    with_deaf_nic(9, "100ms", "mlx5", "mlx5").failed_with(why);
}

#[test]
fn ranks_that_differ_are_told_how() {
    let (fabric, arguments) =
        (Fabric::new(""), "--fork 2 --last HALYARD_MLX5_TRANSPORT=dc barriers");
    on(&fabric, "", "operations", arguments).run().failed_with("the use of DC is");
}
