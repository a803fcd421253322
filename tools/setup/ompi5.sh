#!/usr/bin/env bash
# Open MPI 5, with UCX and libfabric 2.
. "$(dirname "$0")/common.sh"
need_conda ompi5 openmpi=5.0.11 ucx=1.22.0 libfabric=2.6
