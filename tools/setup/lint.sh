#!/usr/bin/env bash
# The linters that Rust does not bring.
. "$(dirname "$0")/common.sh"
need_apt shellcheck git
