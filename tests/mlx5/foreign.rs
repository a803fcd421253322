//! The model under a client that others wrote, and Halyard's requests beside that client's.

use std::process::Command;

use halyard_tests::connectx::Fabric;
use halyard_tests::{Run, cached, compile};

use crate::program::library_flags;

#[test]
fn requests_mean_what_those_of_nvidias_header_do() {
    let includes = ["nvshmem/cpu-include", "nvcc/cuda/include", "nvcc/cuda/include/cccl"];
    let includes = includes.map(|folder| format!("-isystem{}", cached(folder).display()));
    // That header uses `typeof`, and puns types.
    let dialect = ["-std=gnu++17", "-fno-strict-aliasing", "-O1", "-Wno-maybe-uninitialized"]
        .map(String::from);
    let flags = [&includes[..], &dialect, &library_flags()].concat();
    let program = compile(Command::new("c++"), "tests/mlx5/foreign.cu", &flags);
    for (switches, transport) in [("", "rc"), ("", "dc"), ("roce", "dc")] {
        let (fabric, mut command) = (Fabric::new(switches), Command::new(&program));
        command.args(["--threads", "1", "--route", "mlx5"]).envs(fabric.variables());
        command.env("HALYARD_DEVICE_ROUTES", "mlx5").env("HALYARD_MLX5_TRANSPORT", transport);
        let output = command.env("HALYARD_BACKENDS", "self,shm").run().succeeded();
        let (theirs, ours) = output.stdout.split_once("client Halyard\n").unwrap();
        for (start, count) in [("request ", 37), ("fetched ", 24), ("memory ", 1)] {
            let [theirs, ours] = [theirs, ours]
                .map(|text| Vec::from_iter(text.lines().filter(|line| line.starts_with(start))));
            assert_eq!((theirs.len(), ours.len()), (count, count), "{output}");
            theirs
                .iter()
                .zip(ours)
                .for_each(|(theirs, ours)| assert_eq!(*theirs, ours, "on {transport}"));
        }
    }
}
