//! The headers and the examples compile for GPUs, with no warning.

use std::process::Command;

use halyard_tests::{Run, Scratch, cached, compile, repository, staged, standin};

fn nvcc(source: &str, options: &[&str]) {
    let (mut nvcc, scratch) = (Command::new(cached("nvcc/cuda/bin/nvcc")), Scratch::new());
    nvcc.args(["-Werror", "all-warnings", "-Xcompiler", "-Wall,-Wextra,-Werror", "-I"]);
    nvcc.arg(staged("include")).args(options).arg(repository(source));
    nvcc.arg("-o").arg(scratch.join("output")).run().succeeded();
}

#[test]
fn examples_compile_for_sm_80_and_sm_90() {
    for name in ["ping_pong", "halo", "all_to_all"] {
        let targets =
            ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=sm_90"];
        nvcc(&format!("gpu/device/examples/{name}.cu"), &[targets[0], targets[1], "-c"]);
    }
}

#[test]
fn bulk_copies_compile_for_sm_90() {
    nvcc("tests/device/hardware.cu", &["-arch=sm_90", "-cubin"]);
}

/// The flat functions hold every call, for every kind of group.
#[test]
fn every_call_compiles_with_nvcc_for_sm_80() {
    nvcc(
        "gpu/device/include/halyard/device_flat.cuh",
        &["-arch=sm_80", "-Ofc=max", "-rdc=true", "-cubin", "-x", "cu"],
    );
}

#[test]
fn every_call_compiles_with_nvrtc_for_sm_90() {
    let libraries = cached("nvcc/cuda/lib");
    let flags = [standin::cuda_headers(), libraries.join("libnvrtc.so.13").display().to_string()];
    let mut nvrtc = Command::new(compile(Command::new("cc"), "tests/device/nvrtc.c", &flags));
    nvrtc.args([
        "halyard/device_flat.cuh",
        "-arch=compute_90",
        "-default-device",
        "-Ofc=max",
        "-rdc=true",
    ]);
    nvrtc.arg(format!("-I{}", staged("include").display())).env("LD_LIBRARY_PATH", libraries);
    let output = nvrtc.run().succeeded();
    assert_eq!(output.stderr, "");
    for group in ["thread", "warp", "block"] {
        assert!(
            output.stdout.contains(&format!(" halyard_put_{group}(")),
            "no halyard_put_{group}"
        );
    }
}
