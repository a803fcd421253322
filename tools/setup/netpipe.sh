#!/usr/bin/env bash
# NetPIPE, built for the distribution's Open MPI.
. "$(dirname "$0")/common.sh"
need_apt netpipe-openmpi
