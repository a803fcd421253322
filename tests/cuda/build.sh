#!/usr/bin/env bash
# Builds the stand-in libcuda and the two-rank program `transfers`, for a machine that cannot.
#
# Usage: build.sh OUTPUT STAGE
. "$(dirname "$0")/../../tools/setup/common.sh"
here=$(dirname "$0") output=$1 stage=$2

mkdir -p "$output"
flags=(-std=gnu11 -O1 -Wall -Wextra -Werror -pthread -isystem "$cache/nvcc/cuda/include")
cc "${flags[@]}" -shared -fPIC -Wl,-z,nodelete,-soname,libcuda.so.1 "$here"/../standin/{driver,memory,stream}.c \
    -o "$output/libcuda.so.1"
cc "${flags[@]}" -I"$stage/include" "$here/main.c" -L"$stage/lib" -lhalyard "$output/libcuda.so.1" \
    -o "$output/transfers"
