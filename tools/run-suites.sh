#!/usr/bin/env bash
# Runs `make suite-NAME` for each argument, and ends with one line of totals.
#
# Rust's harness has no verdict for a test that finds it cannot run. Such a test prints
# "skipped: NAME: WHY" and returns, and is counted here as skipped instead of passed.
set -uo pipefail

# A test program that was compiled since then is not compiled again.
export SUITES_BEGAN=$EPOCHSECONDS
read -ra make <<<"${MAKE:-make}"

for suite in "$@"; do
    echo "== suite $suite"
    "${make[@]}" "suite-$suite" 2>&1 </dev/null
    echo "== suite $suite ended with status $? after $SECONDS s"
    SECONDS=0
done | {
    passed=0 failed=0 skipped=0 failed_before=0
    declare -A cannot_run=()
    totals='^test result: .* ([0-9]+) passed; ([0-9]+) failed; ([0-9]+) ignored'
    while IFS= read -r line; do
        if [[ $line =~ $totals ]]; then
            ((passed += BASH_REMATCH[1], failed += BASH_REMATCH[2], skipped += BASH_REMATCH[3]))
            continue
        elif [[ $line =~ skipped:\ ([^ ]+):\  ]]; then
            cannot_run[${BASH_REMATCH[1]}]=1
            ((passed -= 1, skipped += 1))
        elif [[ $line =~ ^test\ ([^ ]+)\ \.\.\.\ ok$ && -n ${cannot_run[${BASH_REMATCH[1]}]:-} ]]; then
            continue
        elif [[ $line =~ ^==\ suite\ .*\ status\ ([0-9]+) ]]; then
            # A suite that broke before its tests could fail is still a failure.
            ((BASH_REMATCH[1] != 0 && failed == failed_before)) && ((failed += 1))
            failed_before=$failed
        elif [[ $line == ok || -z $line || $line == "running 0 tests" ]]; then
            continue
        fi
        printf '%s\n' "$line"
    done
    echo "$passed passed, $failed failed, $skipped skipped"
    ((failed == 0))
}
