#!/usr/bin/env bash
# Fills the GPU kit's part "cuda": the tests of GPU buffers, their benchmark, and Open MPI 5 with UCX.
#
# Usage: build.sh PART STAGE BUILT
. "$(dirname "$0")/../../../tools/setup/common.sh"
part=$(realpath "$1") stage=$(realpath "$2") built=$(realpath "$3") ompi=$cache/ompi5
cd "$(dirname "$0")/.."

# The stand-in is only linked against. It has the real library's name.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
./build.sh "$scratch" "$stage"
cp "$scratch/transfers" "$part"
for program in mpi pingpong; do
    cc -std=gnu11 -O2 -Wall -Wextra -Werror -isystem "$cache/nvcc/cuda/include" -isystem "$ompi/include" $program.c \
        "$ompi/lib/libmpi.so" -Wl,-rpath-link,"$ompi/lib" "$scratch/libcuda.so.1" -o "$part/$program"
done
cp kit/run kit/speed.sh tensors.py "$part"

# A pml component suits one build of Open MPI, so that of the node's is built there.
if [[ -f $built/libhalyard_ompi.a ]]; then
    mkdir "$part/pml"
    cp -r ../../mq/ompi/{build-component.sh,component} "$part/pml"
    strip --strip-debug --remove-section=.llvmbc "$built/libhalyard_ompi.a" -o "$part/pml/rust.a"
    gzip "$part/pml/rust.a"
fi

# Of Open MPI, only what it loads.
pack_open_mpi() {
    cd "$ompi"
    local loaded=(bin/{mpirun,prte,prted,prterun,ompi_info} lib/libmpi.so.40 lib/openmpi/mca_*.so
        lib/pmix/*.so lib/ucx/libuc[mt]_{cuda,cma}.so*)
    {
        printf '%s\n' "${loaded[@]}" etc/*.conf etc/ucx share/{openmpi,pmix,prte}
        LD_LIBRARY_PATH=$ompi/lib ldd "${loaded[@]}" 2>/dev/null | grep -o "$ompi/[^ :]*" || true
    } | while read -r file; do
        [[ ! -e $file ]] || realpath --relative-to=. "$file" "$(dirname "$file")" | {
            read -r real && read -r folder && printf '%s\n' "$real" "$folder/$(basename "$file")"
        }
    done | sort -u >"$scratch/files"
    mkdir -p "$cache/ompi5-kit" "$scratch/ompi5"
    tar -c -T "$scratch/files" | tar -x -C "$scratch/ompi5"
    find "$scratch/ompi5/lib" -type f -name 'libstdc++*' -exec strip --strip-debug {} +
    XZ_OPT="-3 -T0" tar -cJf "$cache/ompi5-kit/ompi5.tar.xz" -C "$scratch/ompi5" .
}
need_apt xz-utils
once ompi5-kit "a trimmed archive of $(cat "$ompi/.recipe")" pack_open_mpi
cp "$cache/ompi5-kit/ompi5.tar.xz" "$part"
