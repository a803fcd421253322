#!/usr/bin/env bash
# The headers by which others describe a ConnectX, which the mlx5 tests check Halyard against:
# NVSHMEM's in $cache/nvshmem, and Linux's in $cache/linux-mlx5.
. "$(dirname "$0")/common.sh"

# Its IBGDA header is no stable interface, so the tests fit only this version.
wheel=nvidia-nvshmem-cu13==3.9.1

unpack_nvshmem() {
    make_venv "$cache/nvshmem/pip" pip
    "$cache/nvshmem/pip/bin/pip" download -q --no-deps --no-cache-dir -d "$cache/nvshmem/pip" "$wheel"
    unzip -q "$cache"/nvshmem/pip/*.whl 'nvidia/nvshmem/include/*' -d "$cache/nvshmem/pip"
    mv "$cache/nvshmem/pip/nvidia/nvshmem/include" "$cache/nvshmem/"
    rm -r "$cache/nvshmem/pip"
    port_to_cpu
}

# A copy in which the few statements of inline PTX are C++, for a grid of one thread.
port_to_cpu() {
    cp -r "$cache/nvshmem/include" "$cache/nvshmem/cpu-include"
    cd "$cache/nvshmem/cpu-include/non_abi/device"
    echo '#define EXTERN_CONSTANT inline' >common/nvshmemi_extern_constant.h
    perl -0pi -e '
        s/"(fence\.acq_rel\.cta|bar\.sync %0, %1);"/""/g;
        s/asm( volatile)?\("mov[^"]*%%\w+;" : "=\w"\((\w+)\)[^;]*;/$2 = 0;/g;
        s/asm volatile\("ld\.b32[^"]*" : "=r"\((\w+)\) : "l"\(&([\w.]+)\)\);/$1 = $2;/;
        s/asm volatile\(\s*"\{.*?"r"\(dbrec_head\)\);/dbrec_val = HTOBE32(dbrec_head & 0xffff);/s;
    ' pt-to-pt/ibgda_device.cuh threadgroup/nvshmemi_common_device_defines.cuh
}

newest_kernel_headers() {
    apt-cache pkgnames linux-headers- | grep -E '^linux-headers-([0-9].*-common|[0-9.]+-[0-9]+)$' | sort -V | tail -1
}

unpack_linux() {
    mkdir "$cache/linux-mlx5"
    cd "$cache/linux-mlx5"
    # A mirror drops the version that an old list names.
    update_apt
    apt_get -o APT::Sandbox::User="$(id -un)" download "$(newest_kernel_headers)"
    dpkg-deb --fsys-tarfile ./*.deb | tar -x --wildcards --transform 's|.*/||' '*/include/linux/mlx5/*.h'
    rm ./*.deb
    # Only mlx5_ifc.h compiles outside the kernel, so what is needed of the others is copied out.
    local names='OPCODE_DUMP|ATOMIC_MODE_(8B|IB_COMP)|ATOMIC_OPS_\w+|FENCE_MODE_FENCE|QPC_ST_DCI'
    names+='|CMD_OP_2RST_QP|TIMESTAMP_FORMAT_CAP_REAL_TIME'
    sed -nE "s/^\s*(MLX5_($names))\s*= ([^,]+),$/enum { \1 = \4 };/p" \
        device.h driver.h qp.h mlx5_ifc.h >kernel-constants.h
}

need_apt libibverbs-dev unzip
once nvshmem "$wheel" unpack_nvshmem
once linux-mlx5 "Linux's mlx5 headers" unpack_linux
