#!/usr/bin/env bash
# shmem4py's sources and test suite, and what they need. The tests build it against Halyard.
. "$(dirname "$0")/common.sh"

version=1.0.0
home=$cache/shmem4py

install_sources() {
    # Its tests fail on NumPy 2.
    make_venv "$home" numpy==1.26.4 cffi==2.1.1 "$setuptools"
    "$home/bin/pip" download -q --no-deps --no-binary shmem4py --no-build-isolation -d "$home" \
        "shmem4py==$version"
    mkdir "$home/source"
    tar -xzf "$home/shmem4py-$version.tar.gz" -C "$home/source" --strip-components=1
}

python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ||
    need_apt python3-dev
once shmem4py "shmem4py==$version" install_sources
