#!/usr/bin/env bash
# NVSHMEM, from its wheel, for the device API's benchmarks. Its root is $cache/device-peer/nvidia/nvshmem.
. "$(dirname "$0")/common.sh"

wheel=nvidia-nvshmem-cu13==3.4.5
once device-peer "$wheel" make_venv "$cache/device-peer/venv" --no-deps --target "$cache/device-peer" "$wheel"
