#!/usr/bin/env bash
# A C compiler, which Rust needs to link, and a check for Rust itself.
. "$(dirname "$0")/common.sh"
command -v "${CARGO:-cargo}" >/dev/null || fail "Halyard needs Rust 1.94 or later: install it with rustup."
command -v cc >/dev/null || need_apt gcc libc6-dev
