#!/usr/bin/env bash
# A qemu guest with soft-RoCE: Debian's kernel, and an initramfs that loads the modules it needs.
# Where there is no such kernel it installs nothing, and the tests that need the guest are skipped.
. "$(dirname "$0")/common.sh"

modules=(virtio_pci 9pnet_virtio 9p veth sch_netem crc32_generic ib_uverbs rdma_rxe)
init=$(realpath "$(dirname "$0")/../../tests/verbs/init.sh")

# The name of the kernel's package holds a number that moves, so ask a package that follows it.
kernel_package() {
    apt-cache depends linux-image-6.12-amd64 linux-image-amd64 2>/dev/null |
        sed -n 's/^ *Depends: \(linux-image-.*\)/\1/p' | sort -V | tail -n 1
}

make_guest() {
    local guest=$cache/guest package version module
    update_apt
    package=$(kernel_package)
    mkdir -p "$guest/root/modules"
    unpack_debs "$guest/unpacked" "$package"
    [[ -d lib ]] || ln -s usr/lib lib
    version=$(ls lib/modules)
    /sbin/depmod -b . "$version"
    /sbin/modprobe -d . -S "$version" -a --show-depends "${modules[@]}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
        xz -dcf "$module" >"../root/modules/$(basename "$module" .xz)"
        basename "$module" .xz >>../root/modules/order
    done
    mv boot/vmlinuz-* ../kernel
    cd ../root
    cp /bin/busybox busybox
    cp "$init" init
    find . | ./busybox cpio -o -H newc >../initramfs 2>/dev/null
    rm -rf "$guest"/{unpacked,root}
}

[[ $(uname -m) == x86_64 && -e /etc/debian_version ]] || exit 0
need_apt busybox-static kmod xz-utils iproute2 ibverbs-providers binutils
need_unpacked qemu qemu-system-x86 qemu-system-common qemu-system-data seabios
[[ -n $(kernel_package) ]] || exit 0
once guest "a kernel with ${modules[*]}, and init $(cksum <"$init" | cut -d ' ' -f 1)" make_guest
