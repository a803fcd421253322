#!/usr/bin/env bash
# Builds the pml component for one Open MPI, as OUTPUT/<build id of its libmpi>/mca_pml_halyard.so,
# and prints that id. For an Open MPI that can take no component, it says why and prints nothing.
#
# Usage: build-component.sh PREFIX RUST_HALF OUTPUT
set -euo pipefail

prefix=$1 rust_half=$2 output=$3
sources=$(dirname "$0")/component

decline() {
    echo "no pml component for the Open MPI in $prefix: $1; it can use the libfabric provider" >&2
    exit 0
}

# Debian's plain name may lead to another MPI.
mpicc=$(command -v "$prefix/bin/mpicc.openmpi" || command -v "$prefix/bin/mpicc") ||
    { echo "$prefix/bin has no mpicc" >&2 && exit 1; }
version=$("$mpicc" --showme:version 2>&1) || decline "its mpicc is not Open MPI's"
[[ $version == *"Open MPI 4.1."* ]] || decline "it is not version 4.1"

includes=() headers="" library=""
for directory in $("$mpicc" --showme:incdirs); do
    includes+=(-isystem "$directory" -isystem "$directory/openmpi")
    [[ -f $directory/openmpi/ompi/mca/pml/pml.h ]] && headers=yes
done
[[ $headers ]] || decline "it was configured without --with-devel-headers"
for directory in $("$mpicc" --showme:libdirs); do
    [[ -z $library && -f $directory/libmpi.so ]] && library=$directory/libmpi.so
done
[[ $library ]] || decline "it has no libmpi.so"
id=$(LC_ALL=C readelf --notes "$library" | sed -n 's/.*Build ID: //p')
[[ $id ]] || decline "its libmpi.so has no GNU build id"

mkdir -p "$output/$id"
object=$output/$id/component.o
read -ra flags <<<"${CFLAGS:--O2 -g}"
# Open MPI's headers use a 16-byte compare-and-swap.
[[ $(uname -m) == x86_64 ]] && flags+=(-mcx16)
# Vectors only lengthen the paths of short messages here.
flags+=(-fno-tree-vectorize)
"${CC:-cc}" -std=gnu11 "${flags[@]}" -Wall -Wextra -Werror -fPIC -fvisibility=hidden \
    -DNDEBUG -DBUILT_FOR="\"$id\"" "${includes[@]}" -r "$sources"/*.c -o "$object"
# Weak, so that an Open MPI which lacks some of these still loads the component and hears it refuse.
objcopy --wildcard --weaken-symbol={ompi,opal,orte,mca}'_*' "$object"
# It stays loaded, since Rust leaves destructors with the threads that called it.
"${CC:-cc}" -shared "$object" "$rust_half" -o "$output/$id/mca_pml_halyard.so" \
    -Wl,--version-script="$sources/exports.map",--gc-sections,-z,nodelete \
    -Wl,--no-as-needed "$library" -Wl,--as-needed -pthread -ldl -lm
echo "$id"
