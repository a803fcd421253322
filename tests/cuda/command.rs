//! What `halyard info` and `halyard bench` do about GPUs.

use std::path::Path;
use std::process::Command;

use halyard_tests::{Run, Scratch, Stats, halyard, standin};
use serde_json::Value;

fn with_libraries(libraries: &[&Path]) -> Command {
    let mut command = halyard();
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
    command.env("HALYARD_BACKENDS", "self,shm");
    command
}

fn info(command: &mut Command) -> Value {
    let output = command.args(["info", "--json"]).run().succeeded();
    serde_json::from_str::<Value>(&output.stdout).unwrap()["cuda"].take()
}

fn path<'a>(cuda: &'a Value, name: &str) -> &'a Value {
    cuda["paths"].as_array().unwrap().iter().find(|path| path["name"] == name).unwrap()
}

#[test]
fn info_lists_gpus_and_paths() {
    let cuda = info(&mut with_libraries(&[standin::cuda(), standin::gdrcopy()]));
    assert_eq!(cuda["gpus"][1]["uuid"], "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1");
    for name in ["bounce", "gdrcopy", "ipc"] {
        assert_eq!(path(&cuda, name)["usable"], true, "{cuda}");
    }
    assert_eq!(path(&cuda, "rdma")["usable"], false, "{cuda}");

    let mut command = with_libraries(&[standin::cuda(), standin::gdrcopy()]);
    let text = command.env("STANDIN_FAIL", "gdr_open").arg("info").run().succeeded();
    assert!(text.stdout.contains("load the kernel module gdrdrv"), "{text}");
}

#[test]
fn info_says_why_cuda_is_off() {
    let lacking = standin::cuda_without("cuCtxGetId");
    for (library, setting, why) in [
        (standin::cuda(), ("STANDIN_VERSION", "11080"), "is for CUDA 11.8"),
        (standin::cuda(), ("CUDA_VISIBLE_DEVICES", ""), "CUDA_ERROR_NO_DEVICE"),
        (&lacking, ("STANDIN_GPUS", "1"), "libcuda has no cuCtxGetId"),
    ] {
        let cuda = info(with_libraries(&[library]).envs([setting]));
        assert!(cuda["reason"].as_str().is_some_and(|reason| reason.contains(why)), "{cuda}");
    }
}

#[test]
fn bench_measures_gpu_buffers() {
    let (mut command, stats) = (with_libraries(&[standin::cuda()]), Scratch::new());
    command.args("bench --memory cuda --sizes 8,1M --milliseconds 5 --json".split(' '));
    let output = command.env("HALYARD_STATS", &*stats).run().succeeded();
    assert!(output.stdout.contains("\"bandwidth\""), "{output}");
    let stats = Stats::read(&stats);
    assert!(stats.sum("/cuda/ipc_bytes") > 0 && stats.sum("/cuda/bounce_bytes") > 0, "{stats:?}");
}
