#!/usr/bin/env bash
# What builds for aarch64 and runs the result here: a cross compiler, qemu-user, and the oldest Rust
# that Halyard supports, with that target's standard library.
. "$(dirname "$0")/common.sh"
[[ $(uname -m) == x86_64 && -e /etc/debian_version ]] || exit 0
need_apt gcc-aarch64-linux-gnu libc6-dev-arm64-cross
need_unpacked qemu-user qemu-user
need_conda aarch64 rust=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0
