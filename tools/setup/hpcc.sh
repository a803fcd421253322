#!/usr/bin/env bash
# The HPC Challenge benchmark, built for the distribution's Open MPI.
. "$(dirname "$0")/common.sh"
need_apt hpcc
