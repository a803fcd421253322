#!/usr/bin/env bash
# in-guest.sh PROGRAM [ARGUMENT...]: runs a program in a qemu guest that has soft-RoCE and no way out.
# Where tools/setup/guest.sh could make no guest, it runs the program here.
#
# The guest has two rails, each a veth pair with a device at both ends: rxe0 and rxe1, rxe2 and rxe3.
set -euo pipefail
guest=${XDG_CACHE_HOME:-$HOME/.cache}/halyard/guest
qemu=$guest/../qemu/usr
[[ -e $guest/.recipe ]] || exec "$@"

exchange=$(mktemp -d)
trap 'rm -rf "$exchange"' EXIT
cat >"$exchange/job" <<JOB
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run/home TMPDIR=/run/tmp TEST_GUEST=yes
export CARGO_TARGET_DIR=$(printf %q "${CARGO_TARGET_DIR:-target}")
mkdir /run/home /run/tmp
echo localhost >/proc/sys/kernel/hostname
# Both ends of a rail are on one host, which must take packets from its own addresses.
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter
ip -batch - <<NETWORK
link set lo up
link add wire0 mtu 9000 type veth peer name wire1 mtu 9000
link add wire2 mtu 9000 type veth peer name wire3 mtu 9000
address add 192.0.2.1/24 dev wire0
address add 192.0.2.2/24 dev wire1
address add 198.51.100.1/24 dev wire2
address add 198.51.100.2/24 dev wire3
NETWORK
for number in 0 1 2 3; do
    ip link set wire\$number up
    rdma link add rxe\$number type rxe netdev wire\$number
    echo 0 >/sys/class/infiniband/rxe\$number/ports/1/hw_counters/lifespan
done
cd $(printf %q "$PWD")
exec $(printf '%q ' "$@")
JOB

boot() {
    # Qemu's own status says nothing about the job. Huge pages would blur the tests' measures of memory.
    QEMU_MODULE_DIR=$qemu/lib/x86_64-linux-gnu/qemu timeout --foreground 900 "$qemu/bin/qemu-system-x86_64" \
        -L "$qemu/share/qemu" -L "$qemu/share/seabios" -accel tcg,thread=multi -cpu max -smp 2 -m 2048 \
        -nic none -nodefaults -display none -serial "file:$exchange/console" -no-reboot \
        -kernel "$guest/kernel" -initrd "$guest/initramfs" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off transparent_hugepage=madvise" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        -virtfs "local,path=$exchange,mount_tag=exchange,security_model=none" </dev/null &
    trap 'kill $! 2>/dev/null || true; rm -rf "$exchange"' EXIT
    tail -n +1 -f --pid=$! "$exchange/output"
}

: >"$exchange/output"
boot
# Under emulation, the kernel can trip over its own code patching as it starts.
[[ -s $exchange/output || -s $exchange/status ]] || boot
if [[ ! -s $exchange/status ]]; then
    echo "The guest did not finish its job. Its console:" >&2
    tail -n 60 "$exchange/console" >&2
    exit 1
fi
exit "$(<"$exchange/status")"
