#!/usr/bin/env bash
# Intel MPI and its benchmarks, which exist for x86-64 only.
. "$(dirname "$0")/common.sh"
[[ $(uname -m) == x86_64 ]] || exit 0
need_pypi impi impi-rt==2021.18.1 impi-devel==2021.18.1
