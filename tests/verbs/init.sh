#!/busybox sh
# shellcheck shell=dash
# The guest's first process. It runs the script `job` of the share `exchange` on the host's files,
# which it sees read-only, and leaves the script's exit status there.
/busybox mkdir -p /bin /host
/busybox --install -s /bin
export PATH=/bin
while read -r module; do insmod "/modules/$module"; done </modules/order

options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$options,ro,cache=loose" host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs tmpfs /host/run
mkdir -p /host/dev/shm /host/dev/pts /host/run/exchange
mount -t tmpfs tmpfs /host/dev/shm
mount -t devpts devpts /host/dev/pts
mount -t 9p -o "$options" exchange /host/run/exchange

chroot /host /bin/sh /run/exchange/job >/host/run/exchange/output 2>&1
echo $? >/host/run/exchange/status
poweroff -f
