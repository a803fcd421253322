#!/usr/bin/env bash
# What makes test hosts out of network namespaces.
. "$(dirname "$0")/common.sh"
need_apt iproute2 util-linux
