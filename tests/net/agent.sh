#!/usr/bin/env bash
# agent.sh [OPTION...] HOST COMMAND...: stands in for ssh between the hosts that a test has made.
#
# As with ssh, a shell reads the command, and the caller's environment stays behind.
set -euo pipefail

while [[ $1 == -* ]]; do
    shift
done
host=$1
shift
exec nsenter --net="$TMPDIR/$host" unshare --uts env -i PATH="$PATH" HOME="$TMPDIR" TMPDIR="$TMPDIR" \
    sh -c "hostname $host; $*"
