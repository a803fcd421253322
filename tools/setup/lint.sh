#!/usr/bin/env bash
# The linters that Rust does not bring.
. "$(dirname "$0")/common.sh"
need_apt shellcheck git
need_pypi python-lint ruff==0.14.0 mypy==1.18.2
