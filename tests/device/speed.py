#!/usr/bin/env python3
"""Runs the device benchmarks beside their peers by turns, and prints medians: speed.py [ROUNDS]."""

import importlib.util
import os
import subprocess
import sys
from collections import defaultdict
from statistics import median

# Each is a command, its settings, and the peer that it is compared with.
RUNS: dict[str, tuple[str, dict[str, str], str]] = {
    "direct": ("./bench direct", {}, "NVSHMEM"),
    "direct only": ("./bench masked", {}, "NVSHMEM"),
    "system scope": ("./bench direct", {"HALYARD_DEVICE_SYSTEM_SCOPE": "yes"}, "NVSHMEM"),
    "proxy": ("./bench proxy", {}, "bare"),
    "bare": ("./bench bare", {}, ""),
}


def add_nvshmem() -> None:
    """Its library is too large for the kit, so it comes from this node's Python package."""
    found = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvshmem")
    if not found or not found.submodule_search_locations:
        print("skipped: NVSHMEM; install the Python package nvidia-nvshmem-cu13==3.4.5")
        return
    settings = {
        "LD_LIBRARY_PATH": f"{next(iter(found.submodule_search_locations))}/lib",
        "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
        "NVSHMEM_REMOTE_TRANSPORT": "none",
        "NVSHMEM_SYMMETRIC_SIZE": "512M",
    }
    RUNS["NVSHMEM"] = ("./nvshmem", settings, "")


def main() -> int:
    add_nvshmem()
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    failed = False
    for _round in range(int(sys.argv[1]) if len(sys.argv) > 1 else 5):
        for name, (command, settings, _peer) in list(RUNS.items()):
            words = ["timeout", "20", *command.split()]
            env = os.environ | settings
            ran = subprocess.run(words, env=env, stdout=subprocess.PIPE, text=True, check=False)
            if ran.returncode:
                print(f"{name} failed with status {ran.returncode}:\n{ran.stdout}")
                failed = True
                del RUNS[name]
                continue
            for figure, value in map(str.split, ran.stdout.splitlines()):
                figures[name, figure].append(float(value))

    for (name, figure), values in figures.items():
        line = (
            f"{name:13}{figure:22}{median(values):8.4g}  ({min(values):.4g} to {max(values):.4g})"
        )
        peer = RUNS[name][2] if name in RUNS else ""
        if theirs := figures.get((peer, figure)):
            ratio = median(ours / other for ours, other in zip(values, theirs, strict=False))
            line += f"  {1 / ratio if figure.endswith('_us') else ratio:.2f}x as fast as {peer}"
        print(line)
    return failed


if __name__ == "__main__":
    sys.exit(main())
