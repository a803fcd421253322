#!/usr/bin/env bash
# pkg-config, by which tests link to the installed libraries.
. "$(dirname "$0")/common.sh"
command -v pkg-config >/dev/null || need_apt pkg-config
