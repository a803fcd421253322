#!/usr/bin/env bash
# The real PSM2 library and its headers, and the libfabric programs that can run on it.
. "$(dirname "$0")/common.sh"
# Debian builds the library only for x86-64.
[[ $(uname -m) != x86_64 ]] || need_apt libpsm2-dev libfabric-bin
