#!/usr/bin/env bash
# The distribution's libfabric, with its headers and test programs.
. "$(dirname "$0")/common.sh"
need_apt libfabric-dev libfabric-bin
