#!/usr/bin/env bash
# Slurm's daemons and srun, from which a test makes a cluster of its own. That test needs root.
. "$(dirname "$0")/common.sh"
((EUID == 0)) || exit 0
need_apt slurmctld slurmd slurm-client munge libpmix-dev iproute2 hostname
