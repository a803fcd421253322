#!/usr/bin/env bash
# C++ and Fortran compilers and pkg-config: the other ways to build an OpenSHMEM program.
. "$(dirname "$0")/common.sh"
need_apt g++ gfortran pkg-config
