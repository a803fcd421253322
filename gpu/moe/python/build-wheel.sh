#!/usr/bin/env bash
# Usage: build-wheel.sh TREE DIR
# Makes DIR hold the wheel, with the library and the plugins of the install tree TREE.
here=$(dirname "$0")
# shellcheck source=tools/setup/common.sh
. "$here/../../../tools/setup/common.sh"
tree=$1 into=$2
draft=$(mktemp -d)
trap 'rm -r "$draft"' EXIT

cp -r "$here"/{pyproject.toml,halyard_moe} "$here"/../../../LICENSE-* "$draft"
# The library finds its plugins beside it, as in the tree.
shopt -s nullglob
for file in "$tree"/lib/{libhalyard_moe.so.0,halyard/backends/*.so}; do
    install -D -s "$file" "$draft/halyard_moe/${file#"$tree"/}"
done

glibc=$(find "$draft" -name '*.so*' -exec objdump -T {} + | grep -o 'GLIBC_2\.[0-9]*' | sort -V | tail -1)
rm -f "$into"/halyard_moe-*.whl
"$cache/wheel/bin/pip" wheel -q --no-index --no-build-isolation -w "$into" "$draft" \
    --config-settings "--build-option=--plat-name=manylinux_2_${glibc#*.}_$(uname -m)"
ls "$into"/halyard_moe-*.whl
