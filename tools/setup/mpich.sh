#!/usr/bin/env bash
# MPICH.
. "$(dirname "$0")/common.sh"
need_conda mpich mpich=5.0.2
