#!/usr/bin/env bash
# Cargo's wrapper around rustc for `make fuzz`: it gives the crates that parse what libFuzzer needs.
# A stable compiler can do that, and other people's crates are shared with the usual build.
case ${CARGO_CRATE_NAME:-} in
halyard | halyard_tcp | fuzz)
    exec "$@" --cfg fuzzing -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares}
    ;;
esac
exec "$@"
