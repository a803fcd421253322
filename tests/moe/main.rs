//! The `moe` suite: dispatch and combine with no GPU, where the kernels run on the calling thread.
//! The kit's `run` has the same cases on a GPU.

use std::fs;
use std::process::Command;

use halyard_tests::connectx::Fabric;
use halyard_tests::{Output, Run, Scratch, cached, compile, repository, target};

fn python() -> Command {
    Command::new(cached("torch/bin/python"))
}

/// Installs the wheel as a user would, and runs `script` with it under torchrun.
fn torchrun(
    ranks: usize,
    script: &str,
    adjust: impl FnOnce(&mut Command) -> &mut Command,
) -> Output {
    let (site, wheels) = (Scratch::new(), target("wheel"));
    let mut pip = python();
    pip.args(["-m", "pip", "install", "--no-index", "halyard-moe", "--target"]).arg(&*site);
    pip.arg("--find-links").arg(wheels).run().succeeded();

    let mut launcher = python();
    launcher.args(["-m", "torch.distributed.run", "--nproc-per-node", &ranks.to_string()]);
    launcher
        .args("--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1".split(' '));
    launcher.env("PYTHONPATH", &*site).env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
    adjust(launcher.arg(repository(script))).run().succeeded()
}

/// How many of the cases need neither a GPU nor to be named.
const CASES: usize = 16;

#[test]
fn python_package_agrees_with_pytorch_on_every_route() {
    let fabric = Fabric::new("");
    let some = "formats,edges,two_batches_in_flight,same_as_direct";
    let jobs = format!(
        "direct:3 direct:3:two_silent_ranks,crowded_gpu proxy:3 \
         mlx5:2:{some},silent_rank mixed:3:{some} tcp:2:formats proxy:3:stopped_rank,dead_rank"
    );
    let output = torchrun(3, "tests/moe/cases.py", |launcher| {
        launcher.args(["--device", "cpu", "--rounds", "24"]).args(jobs.split(' '));
        launcher.envs(fabric.variables()).env("HALYARD_BACKENDS", "self,shm")
    });
    let passed = output.stdout.lines().filter(|line| line.starts_with("passed ")).count();
    assert_eq!(passed, 2 * CASES + 14, "{output}");
}

#[test]
fn python_example_layer_agrees_with_a_dense_one() {
    let output = torchrun(2, "gpu/moe/examples/layer.py", |launcher| launcher);
    assert_eq!(output.stdout.matches("the layer agrees").count(), 2, "{output}");
}

fn library_flags() -> [String; 3] {
    let (include, lib) = (target("moe/include"), target("moe/lib"));
    [format!("-I{}", include.display()), format!("-L{}", lib.display()), "-lhalyard_moe".into()]
}

#[test]
fn c_api_keeps_its_layout_and_refuses_bad_arguments() {
    let program = compile(Command::new("cc"), "tests/moe/arguments.c", &library_flags());
    let output = Command::new(program).env("LD_LIBRARY_PATH", target("moe/lib")).run().succeeded();
    assert_eq!(output.stdout, "passed\n");
}

#[test]
fn cuda_example_layer_builds() {
    let (cuda, scratch) = (cached("nvcc/cuda"), Scratch::new());
    let mut nvcc = Command::new(cuda.join("bin/nvcc"));
    nvcc.args(["-arch=sm_90", "-Werror", "all-warnings", "-Xcompiler", "-Wall,-Wextra,-Werror"]);
    nvcc.arg(repository("gpu/moe/examples/layer.cu")).args(library_flags());
    nvcc.arg("-L").arg(cuda.join("lib")).arg("-o").arg(scratch.join("layer")).run().succeeded();
}

#[test]
fn wheel_is_tied_to_no_python_and_no_pytorch() {
    let wheel = fs::read_dir(target("wheel")).unwrap().next().unwrap().unwrap().file_name();
    assert!(wheel.to_string_lossy().contains("-py3-none-manylinux_"), "{wheel:?}");
    let linked = Command::new("ldd").arg(target("moe/lib/libhalyard_moe.so.0")).run().succeeded();
    for name in ["torch", "python", "cuda", "stdc++"] {
        assert!(!linked.stdout.contains(&format!("lib{name}")), "{linked}");
    }
}
