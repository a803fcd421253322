#!/usr/bin/env bash
# What builds a Python wheel.
. "$(dirname "$0")/common.sh"
need_pypi wheel "$setuptools"
