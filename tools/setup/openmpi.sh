#!/usr/bin/env bash
# The distribution's Open MPI, with its headers.
. "$(dirname "$0")/common.sh"
need_apt openmpi-bin libopenmpi-dev
