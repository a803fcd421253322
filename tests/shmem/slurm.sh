#!/usr/bin/env bash
# slurm.sh DIRECTORY ARGUMENT...: starts a Slurm, and runs srun on it with the arguments. It has
# one node, or two on a virtual cable if the first argument is --nodes=2.
#
# The cluster has network, process and host-name namespaces of its own, so it cannot meet a real
# one, and its daemons die with this script.
set -euo pipefail

if (($$ != 1)); then
    exec unshare --net --uts --pid --fork --kill-child --mount-proc "$BASH" "$0" "$@"
fi
home=$1
shift
PATH=$PATH:/usr/sbin

hostname node
ip link set lo up
if [[ $1 == --nodes=2 ]]; then
    read -r far < <(unshare --net --uts sh -c 'hostname far; echo $$; exec sleep infinity')
    ip link add cable up type veth peer name cable netns "$far"
    ip address add 192.0.2.1/24 dev cable
    nsenter -t "$far" --net sh -ec \
        'ip link set lo up; ip link set cable up; ip address add 192.0.2.2/24 dev cable'
else
    # Slurm resolves no IPv4 address on a machine that has only 127.0.0.1.
    ip address add 192.0.2.1/32 dev lo
fi
mkdir "$home"/{node,far}

export SLURM_CONF=$home/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=halyard
SlurmctldHost=node(192.0.2.1)
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home
SlurmdSpoolDir=$home/%n
TmpFS=$home/%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/%n/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/%n/slurmd.log
SlurmdParameters=config_overrides
MessageTimeout=60
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MailProg=/bin/true
NodeName=node NodeAddr=192.0.2.1 CPUs=8
${far:+NodeName=far NodeAddr=192.0.2.2 CPUs=8}
PartitionName=all Nodes=ALL Default=yes
END
echo CgroupPlugin=cgroup/v1 >"$home/cgroup.conf"

mungekey --create --keyfile "$home/munge.key"
munged --force --origin 127.0.0.1 --key-file "$home/munge.key" --socket "$home/munge.socket" \
    --pid-file "$home/munge.pid" --log-file "$home/munge.log" --seed-file "$home/munge.seed"
slurmctld
slurmd
[[ -z ${far:-} ]] || nsenter -t "$far" --net --uts slurmd
until [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]; do
    sleep 0.1
done
srun "$@"
