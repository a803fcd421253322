# shellcheck shell=bash
# What the set-up scripts share. Each script installs one thing, and does nothing if it is there.
set -euo pipefail

# Peers and test suites that the distribution lacks go here, one folder each.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/halyard
# What builds from Python sources. Newer releases drop features that those rely on.
# shellcheck disable=SC2034
setuptools=setuptools==80.9.0

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

# apt_get ARGUMENT...: one at a time, since several of these scripts may run at once.
apt_get() {
    mkdir -p "$cache"
    flock --close "$cache/.apt.lock" apt-get -qq -o DPkg::Lock::Timeout=300 "$@"
}

# Fetches the lists of packages, if that is allowed and was not done in the last ten minutes.
update_apt() {
    ((EUID == 0)) && [[ -z $(find "$cache/.apt-updated" -mmin -10 2>/dev/null) ]] || return 0
    apt_get update
    touch "$cache/.apt-updated"
}

# need_apt PACKAGE...: installs those that are missing, or tells an ordinary user how to.
need_apt() {
    local package missing=()
    if ! command -v dpkg-query >/dev/null; then
        echo "Not Debian or Ubuntu, so assuming that this system has its own form of: $*" >&2
        return
    fi
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || fail "Some packages are missing. Install them, then try again:" \
        "    sudo apt-get update && sudo apt-get install -y ${missing[*]}"
    update_apt
    DEBIAN_FRONTEND=noninteractive apt_get -y --no-install-recommends --no-remove install "${missing[@]}"
}

# once NAME RECIPE COMMAND...: runs the command, unless $cache/NAME was made to this recipe.
# The stamp is written last, so an interrupted install is done again.
once() {
    local name=$1 recipe=$2
    shift 2
    mkdir -p "$cache"
    (
        flock 9
        [[ $(cat "$cache/$name/.recipe" 2>/dev/null) != "$recipe" ]] || exit 0
        echo "Installing $recipe in $cache/$name" >&2
        rm -rf "${cache:?}/$name"
        "$@"
        echo "$recipe" >"$cache/$name/.recipe"
    ) 9>"$cache/.$name.lock"
}

# unpack_debs DIR PACKAGE...
unpack_debs() {
    local directory=$1 file
    shift
    mkdir -p "$directory"
    cd "$directory"
    apt_get -o APT::Sandbox::User=root download "$@"
    for file in *.deb; do
        dpkg-deb -x "$file" . && rm "$file"
    done
}

# need_unpacked NAME PACKAGE...: unpacks packages in $cache/NAME, and installs only the libraries that
# the first needs. It is for those that would push another version off the system.
need_unpacked() {
    local name=$1 libraries
    shift
    [[ -e $cache/$name/.recipe ]] || update_apt
    mapfile -t libraries < <(apt-cache depends "$1" | sed -En 's/^ *Depends: (z?lib.*)/\1/p')
    need_apt "${libraries[@]}"
    once "$name" "$*" unpack_debs "$cache/$name" "$@"
}

# make_venv DIR REQUIREMENT...
make_venv() {
    local directory=$1
    shift
    python3 -c 'import ensurepip' 2>/dev/null || need_apt python3-venv
    python3 -m venv "$directory"
    "$directory/bin/pip" install -q --no-compile "$@"
}

# need_pypi NAME REQUIREMENT...: makes $cache/NAME, a virtual environment.
need_pypi() {
    local name=$1
    shift
    once "$name" "$*" make_venv "$cache/$name" "$@"
}

# make_conda_environment DIR SPEC...: with a client from PATH, or else with the conda project's own
# library, which is on PyPI.
make_conda_environment() {
    local directory=$1 client
    shift
    if client=$(command -v micromamba || command -v mamba || command -v conda); then
        "$client" create -q -y -p "$directory" --override-channels -c conda-forge "$@"
        return
    fi
    need_pypi rattler py-rattler==0.30.0
    "$cache/rattler/bin/python" - "$directory" "$@" <<'PYTHON'
import asyncio, sys
from rattler import VirtualPackage, install, solve

async def create(directory, *specs):
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, directory, show_progress=False)

asyncio.run(create(*sys.argv[1:]))
PYTHON
}

# need_conda NAME SPEC...: makes $cache/NAME from conda-forge.
need_conda() {
    local name=$1
    shift
    once "$name" "$*" make_conda_environment "$cache/$name" "$@"
}
