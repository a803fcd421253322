#!/usr/bin/env bash
# libFuzzer is built from its C++ source.
. "$(dirname "$0")/common.sh"
need_apt g++
