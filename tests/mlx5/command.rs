//! `halyard info` and `halyard selftest`, on the model and the stand-in for libcuda.

use std::env;

use halyard_tests::connectx::{self, Fabric};
use halyard_tests::{Output, Run, halyard, standin};

fn run(arguments: &str, switches: &str, variables: &[(&str, &str)]) -> Output {
    let (fabric, mut command) = (Fabric::new(switches), halyard());
    let libraries = env::join_paths([&connectx::libraries(), standin::cuda()]).unwrap();
    command.args(arguments.split(' ')).envs(fabric.variables()).env("LD_LIBRARY_PATH", libraries);
    command.env("HALYARD_TCP_INTERFACES", "lo").envs(variables.iter().copied()).run()
}

/// What `halyard info` says of kernels.
fn kernels(switches: &str, variables: &[(&str, &str)]) -> String {
    let variables = [&[("HALYARD_BACKENDS", "self")], variables].concat();
    let stdout = run("info", switches, &variables).succeeded().stdout;
    stdout[stdout.find("mlx5 from kernels").expect(&stdout)..].into()
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    assert!(phrases.iter().all(|phrase| text.contains(phrase)), "wanted {phrases:?} in {text}");
}

#[test]
fn selftest_tries_every_mode_on_every_link() {
    for switches in ["", "roce", "no_compact_av,big_endian,no_dedicated_uar,no_shared_uar"] {
        let report = run("selftest", switches, &[]).succeeded().stdout;
        assert_says(
            &report,
            &[
                "firmware model",
                "ok      DC, queues in GPU memory, rung by kernels",
                "0 of 10 failed",
            ],
        );
    }
}

#[test]
fn selftest_names_what_fails() {
    let output = run("selftest", "no_dc,no_uar_mapping", &[]);
    assert!(!output.status.success(), "{output}");
    let phrases =
        ["FAILED  RC, queues in GPU memory, rung by kernels", "FAILED  DC", "3 of 7 failed"];
    assert_says(&output.stdout, &phrases);
}

#[test]
fn queues_reach_the_gpu_by_dma_buf_or_else_as_peer_memory() {
    assert_says(
        &kernels("no_peermem", &[]),
        &["RC on mlx5_0:1, queues in GPU memory, rung by kernels", "by dma-buf"],
    );
    assert_says(&kernels("no_dmabuf", &[]), &["rung by kernels", "as peer memory"]);
    assert_says(&kernels("no_dmabuf,no_peermem", &[]), &["not usable", "peermem"]);
}

#[test]
fn refused_doorbell_mapping_falls_to_a_host_thread_and_names_the_option() {
    let phrases = [": usable", "GPU memory, rung by a host thread", "PeerMappingOverride=1"];
    assert_says(&kernels("no_uar_mapping", &[]), &phrases);
}

#[test]
fn what_the_adapter_lacks_is_named() {
    for (switches, variable, why) in [
        ("no_devx", ("HALYARD_MLX5_NICS", "1"), "DEVX"),
        ("no_masked_atomics", ("HALYARD_MLX5_NICS", "1"), "has no masked atomics"),
        (
            "no_dedicated_uar,no_shared_uar,no_blueflame_uar",
            ("HALYARD_MLX5_NICS", "1"),
            "doorbell page",
        ),
        ("no_dc", ("HALYARD_MLX5_TRANSPORT", "dc"), "HALYARD_MLX5_TRANSPORT is dc"),
        ("devices=2", ("HALYARD_MLX5_NICS", "3"), "HALYARD_MLX5_NICS is 3, but 2"),
    ] {
        assert_says(&kernels(switches, &[variable]), &["not usable", why]);
    }
}

#[test]
fn host_traffic_uses_it_only_when_asked() {
    let unasked = run("info", "", &[("HALYARD_BACKENDS", "^tcp,shm")]).succeeded().stdout;
    assert_says(&unasked, &["\nmlx5: not usable", "only if HALYARD_BACKENDS names it"]);
    assert_says(
        &run("info", "", &[("HALYARD_BACKENDS", "mlx5")]).succeeded().stdout,
        &["\nmlx5: usable"],
    );
}
