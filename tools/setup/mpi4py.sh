#!/usr/bin/env bash
# mpi4py's wheel, which runs on any MPI, and the test suite from its source package.
. "$(dirname "$0")/common.sh"

version=4.1.2
home=$cache/mpi4py

install_with_tests() {
    make_venv "$home" "mpi4py==$version" "$setuptools"
    "$home/bin/pip" download -q --no-deps --no-binary mpi4py --no-build-isolation -d "$home" \
        "mpi4py==$version"
    tar -xzf "$home/mpi4py-$version.tar.gz" -C "$home" --strip-components=1 "mpi4py-$version/test"
}

once mpi4py "mpi4py==$version" install_with_tests
