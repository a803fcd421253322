#!/usr/bin/env bash
# dist.sh TREE OUTPUT: packs the install tree as a tarball and a .deb, and the sources as a tarball
# that builds with no network.
set -euo pipefail
tree=$(realpath "$1")
mkdir -p "$2"
output=$(realpath "$2")
cd "$(dirname "$0")/.."

version=$("$tree/bin/halyard" --version | cut -d ' ' -f 2)
name=halyard-$version
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022

# pack FOLDER FILE
pack() {
    tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mode=go=rX,g-s \
        -czf "$output/$2" "$1"
    echo "$output/$2"
}

# copy_tree PLACE
copy_tree() {
    mkdir -p "$1/share/doc/halyard"
    cp -a "$tree/." "$1"
    cp -r README.md LICENSE-* docs "$1/share/doc/halyard"
}

binary_tarball() {
    local folder
    folder=$name-linux-$(uname -m)
    copy_tree "$work/$folder"
    pack "$folder" "$folder.tar.gz"
}

debian_package() {
    local root=$work/deb architecture glibc
    if ! command -v dpkg-deb >/dev/null; then
        echo "No dpkg-deb here, so no .deb." >&2
        return
    fi
    architecture=$(dpkg --print-architecture)
    glibc=$(getconf GNU_LIBC_VERSION | cut -d ' ' -f 2)
    copy_tree "$root/usr"
    # The tree has the modes of its builder's umask.
    chmod -R go=rX,g-s "$root"
    mkdir "$root/DEBIAN"
    echo "activate-noawait ldconfig" >"$root/DEBIAN/triggers"
    cat >"$root/DEBIAN/control" <<CONTROL
Package: halyard
Version: $version
Architecture: $architecture
Maintainer: The Halyard project
Section: libs
Priority: optional
Depends: libc6 (>= $glibc), libgcc-s1
Suggests: openmpi-bin, libibverbs1, ibverbs-providers
Description: kernel-bypass communication for MPI, OpenSHMEM, PSM2 and CUDA
 The halyard command, the libraries and their headers, the Open MPI component
 and the libfabric provider.
CONTROL
    dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$output/halyard_${version}_$architecture.deb" >/dev/null
    echo "$output/halyard_${version}_$architecture.deb"
}

source_tarball() {
    local root=$work/$name
    mkdir -p "$root/.cargo"
    if [[ -e .git ]]; then
        git ls-files -z | tar --null -T - -cf - | tar -C "$root" -xf -
    else
        tar --exclude=./target --exclude=./vendor -cf - . | tar -C "$root" -xf -
    fi
    "${CARGO:-cargo}" vendor --quiet --locked --respect-source-config "$root/vendor" >/dev/null
    cat >"$root/.cargo/config.toml" <<CONFIG
[source.crates-io]
replace-with = "vendored"

[source.vendored]
directory = "vendor"
CONFIG
    pack "$name" "$name.tar.gz"
}

binary_tarball
debian_package
source_tarball
