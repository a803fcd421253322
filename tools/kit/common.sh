# shellcheck shell=bash
# What the parts of the GPU kit share. A part's `run` script sources this, and ends with `finish`.
set -u
cd "$(dirname "$0")" || exit
kit=$(dirname "$PWD")
# The install tree travels packed, which keeps the kit under 64 MB.
[[ -d $kit/halyard ]] || tar -C "$kit" -xf "$kit/halyard.tar.xz" || exit
export PATH=$kit/halyard/bin:$PATH LD_LIBRARY_PATH=$kit/halyard/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
failures=0 has_mps=false

# check NAME SECONDS COMMAND...: runs one test under a time limit, and goes on if it fails.
check() {
    local name=$1 limit=$2 start=$SECONDS verdict=ok
    shift 2
    timeout --kill-after=2 "$limit" "$@" || { verdict="FAILED ($?)" && ((failures += 1)); }
    echo "$name: $verdict in $((SECONDS - start)) s"
    # A client that was killed under a kernel can break its daemon, and with that every later client.
    if [[ $verdict != ok ]] && $has_mps; then stop_mps && start_mps; fi
}

# Between these two, processes share the GPU through an MPS daemon of this script's own.
start_mps() {
    CUDA_MPS_PIPE_DIRECTORY=$(mktemp -d)
    export CUDA_MPS_PIPE_DIRECTORY CUDA_MPS_LOG_DIRECTORY=$CUDA_MPS_PIPE_DIRECTORY
    trap stop_mps EXIT
    check "start MPS" 10 nvidia-cuda-mps-control -d
    has_mps=true
}

stop_mps() {
    trap - EXIT
    has_mps=false
    echo quit | timeout 10 nvidia-cuda-mps-control
    rm -rf "$CUDA_MPS_PIPE_DIRECTORY"
    unset CUDA_MPS_PIPE_DIRECTORY CUDA_MPS_LOG_DIRECTORY
}

finish() {
    exit $((failures > 0))
}
