#!/usr/bin/env bash
# NVIDIA's CUDA compiler, run-time library and NVRTC, from their wheels. No GPU is needed.
# The toolkit's root is then $cache/nvcc/cuda.
. "$(dirname "$0")/common.sh"

wheels=(nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88
    nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85 nvidia-cuda-nvrtc==13.0.88)

install_toolkit() {
    make_venv "$cache/nvcc" "${wheels[@]}"
    ln -sr "$cache"/nvcc/lib/python*/site-packages/nvidia/cu13 "$cache/nvcc/cuda"
}

command -v c++ >/dev/null || need_apt g++
once nvcc "${wheels[*]}" install_toolkit
