#!/usr/bin/env bash
# The memory checker that the C faces run under.
. "$(dirname "$0")/common.sh"
need_apt valgrind
