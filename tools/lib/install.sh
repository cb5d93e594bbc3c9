# shellcheck shell=bash
# Installs what the scripts in tools/ need. They source it from the root of the checkout.

# Root's cache is outside its home, because tests then run programs as `nobody`, and
# conda-forge's libibverbs looks for its providers under the prefix it was installed in.
if ((EUID == 0)); then
    cache=/var/cache/ferroce
else
    cache=${XDG_CACHE_HOME:-$HOME/.cache}/ferroce
fi

step() {
    printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*" >&2
}

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# install_packages DEBIAN_PACKAGE...
install_packages() {
    local package missing=()
    command -v dpkg-query >/dev/null || fail "this is not Debian or Ubuntu; it needs their packages: $*"
    for package; do
        dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -x installed >/dev/null ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    step "Installing ${missing[*]}"
    # One unreachable source is no reason to stop: the installation fails if it mattered.
    as_root apt-get -qq update || :
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

# What building ferroce and running verbs programs takes.
install_basics() {
    command -v cargo >/dev/null || fail "cargo is not on PATH: install Rust first"
    install_packages gcc libc6-dev libibverbs-dev librdmacm-dev ibverbs-providers ibverbs-utils perftest
}

# install_rdma_core RELEASE...: conda-forge's builds, each in $cache/rdma-core-RELEASE.
install_rdma_core() {
    local release prefix left_out=()
    for release; do
        prefix=$cache/rdma-core-$release
        if compgen -G "$prefix/conda-meta/rdma-core-*.json" >/dev/null; then
            continue
        elif command -v micromamba >/dev/null; then
            step "Installing rdma-core $release from conda-forge"
            (umask 022 && micromamba create -qy -p "$prefix" --override-channels -c conda-forge "rdma-core=$release")
        else
            left_out+=("$release")
        fi
    done
    ((${#left_out[@]})) || return 0
    local notice="micromamba is not installed, so rdma-core ${left_out[*]} are left out"
    [[ ${CI:-} != true ]] || fail "$notice"
    echo "$notice" >&2
}

# Has release builds link the command and its libraries against glibc 2.28, as RHEL 8 and Kylin 10 have it.
# See tools/lib/sysroot.rs. A FERROCE_SYSROOT that is already set is kept, and an empty one means this machine's glibc.
use_old_glibc() {
    [[ ! -v FERROCE_SYSROOT ]] || return 0
    local machine prefix=$cache/glibc-2.28
    machine=$(uname -m)
    if ! compgen -G "$prefix/conda-meta/sysroot_*.json" >/dev/null; then
        if ! command -v micromamba >/dev/null; then
            local notice="micromamba is not installed, so the build needs this machine's glibc or a later one"
            [[ ${CI:-} != true ]] || fail "$notice"
            echo "$notice" >&2
            return 0
        fi
        step "Installing glibc 2.28 from conda-forge"
        (umask 022 && micromamba create -qy -p "$prefix" --override-channels -c conda-forge \
            "sysroot_linux-${machine/x86_64/64}=2.28" >&2)
    fi
    export FERROCE_SYSROOT=$prefix/$machine-conda-linux-gnu/sysroot
}

# private_apt ARCHITECTURE apt-get|apt-cache ARGUMENT...: apt with package lists of our own, which needs
# no root and leaves the system's packages and architectures as they are.
private_apt() {
    local state=$cache/apt-$1
    local options=(-qq -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o Dir::State::status=/dev/null
        -o "APT::Sandbox::User=$(id -un)" -o "APT::Architecture=$1" -o "APT::Architectures=$1")
    if [[ ! -d $state || $(find "$state" -maxdepth 0 -mmin +60) ]]; then
        mkdir -p "$state/lists/partial"
        apt-get "${options[@]}" update >&2 || :
        touch "$state"
    fi
    "$2" "${options[@]}" "${@:3}"
}

# unpack_packages DIRECTORY ARCHITECTURE DEBIAN_PACKAGE...: their files only, without their dependencies.
unpack_packages() (
    mkdir -p "$1"
    cd "$1" || exit
    private_apt "$2" apt-get download "${@:3}"
    for package in *.deb; do
        dpkg -x "$package" .
        rm "$package"
    done
)

# rdma-core's own tests, in $cache/pyverbs-suite. Debian ships them as compressed documentation, which
# slim images leave out.
install_pyverbs_suite() {
    install_packages python3-pyverbs
    [[ ! -e $cache/pyverbs-suite ]] || return 0
    local files=$cache/pyverbs-package
    local tests=$files/usr/share/doc/rdma-core/tests
    step "Unpacking rdma-core's tests"
    unpack_packages "$files" amd64 python3-pyverbs
    gunzip -f "$tests"/*.gz
    /usr/bin/python3 -m compileall -q "$tests"
    mv "$tests" "$cache/pyverbs-suite"
    rm -r "$files"
}
