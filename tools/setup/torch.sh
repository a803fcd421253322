#!/usr/bin/env bash
# PyTorch for the CPU, on which the Python package is tested where there is no GPU.
. "$(dirname "$0")/common.sh"
need_conda torch python=3.12 'pytorch=2.8=cpu_generic*' nomkl numpy pip
