#!/usr/bin/env bash
# C++ and Fortran compilers, for the OpenSHMEM programs in those languages.
. "$(dirname "$0")/common.sh"
need_apt g++ gfortran
