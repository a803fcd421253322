#!/usr/bin/env bash
# What rdma-sys needs to build: the headers of rdma-core, and libclang to read them.
. "$(dirname "$0")/common.sh"
need_apt pkg-config libclang-dev libibverbs-dev librdmacm-dev
