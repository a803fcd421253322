//! The build for aarch64, with the oldest Rust that is supported.
//!
//! qemu-user runs it with this processor's memory ordering, so it proves nothing about barriers.

use std::path::Path;

use halyard_tests::{Output, Run, cached, repository, skip};

use crate::{BUILD_TIME, building};

fn cargo(arguments: &str) -> Output {
    let (toolchain, target) = (cached("aarch64/bin"), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let mut cargo = building(toolchain.join("cargo"), &target.join("aarch64"));
    cargo.env("RUSTC", toolchain.join("rustc")).env("RUSTDOC", toolchain.join("rustdoc"));
    cargo.env("CARGO_BUILD_TARGET", "aarch64-unknown-linux-gnu");
    cargo.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc");
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
    cargo.env(
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER",
        format!("{} -L /usr/aarch64-linux-gnu", cached("qemu-user/usr/bin/qemu-aarch64").display()),
    );
    cargo.args(arguments.split(' ')).current_dir(repository("")).run_within(BUILD_TIME).succeeded()
}

#[test]
fn everything_builds_and_the_backends_conform_under_qemu() {
    if !cached("aarch64").exists() {
        skip!("the cross compiler is set up only on x86-64 with Debian or Ubuntu");
    }
    let built = cargo("build --locked");
    assert!(!built.stderr.contains("warning"), "{built}");
    // qemu-user has no cross-memory attach.
    let output = cargo("test --locked -p halyard-tests --test unit -- backends:: --skip get_reads");
    let passed = |backend| output.stdout.contains(&format!("test backends::{backend}::"));
    assert!(passed("loopback") && passed("shm_by_default"), "{output}");
}
