//! Builds the kernels for GPUs with nvcc, and for the CPU with the host's compiler.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const SOURCE: &str = "kernels/kernels.cu";

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The one that `NVCC` names, or else the one that `tools/setup/nvcc.sh` installs, or the path's.
fn nvcc() -> PathBuf {
    let cache = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or(env::home_dir().map(|home| home.join(".cache")));
    let installed = cache.map(|cache| cache.join("halyard/nvcc/cuda/bin/nvcc"));
    let named = variable("NVCC").map(PathBuf::from);
    named.or(installed.filter(|file| file.exists())).unwrap_or("nvcc".into())
}

fn main() {
    let headers = env::var("DEP_HALYARD_DEVICE_INCLUDE").unwrap();
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-changed={headers}");
    println!("cargo::rustc-link-arg=-Wl,-soname,libhalyard_moe.so.0,-z,nodelete");

    let mut command = Command::new(nvcc());
    command.args(["-fatbin", "-std=c++17", "-Werror", "all-warnings", "-I", &headers, SOURCE]);
    // Machine code takes most of the time, so a debug build leaves it to the driver.
    let released = env::var("PROFILE").is_ok_and(|profile| profile == "release");
    let targets =
        variable("CUDAARCHS").unwrap_or(if released { "80-real;90" } else { "80-virtual" }.into());
    for target in targets.split(';') {
        let (number, code) = match target.split_once('-') {
            Some((number, "real")) => (number, format!("sm_{number}")),
            Some((number, "virtual")) => (number, format!("compute_{number}")),
            _ => (target, format!("[sm_{target},compute_{target}]")),
        };
        command.arg(format!("-gencode=arch=compute_{number},code={code}"));
    }
    command.arg("-o").arg(PathBuf::from(env::var("OUT_DIR").unwrap()).join("kernels.fatbin"));
    let status = command.status().unwrap_or_else(|why| {
        panic!("cannot run nvcc: {why}; run tools/setup/nvcc.sh, or set NVCC to the compiler")
    });
    assert!(status.success(), "{command:?} failed");

    let mut host = cc::Build::new();
    host.cpp(true).std("c++17").cpp_link_stdlib(None).include(headers).file(SOURCE);
    host.flags(["-xc++", "-fno-exceptions", "-fno-strict-aliasing"]).debug(false);
    host.compile("kernels");
}
