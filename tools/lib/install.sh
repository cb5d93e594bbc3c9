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
    rdma_core_notice="micromamba is not installed, so rdma-core ${left_out[*]} are left out"
    [[ ${CI:-} != true ]] || fail "$rdma_core_notice"
    echo "$rdma_core_notice" >&2
}

# unpack_packages DIRECTORY ARCHITECTURE DEBIAN_PACKAGE...: their files only, leaving the system's
# packages and architectures as they are.
unpack_packages() (
    directory=$1 architecture=$2
    shift 2
    lists=$cache/apt-$architecture
    options=(-qq -o "Dir::State::Lists=$lists" -o "Dir::Cache=$lists" -o "APT::Sandbox::User=$(id -un)"
        -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture" -o Dir::State::status=/dev/null)
    mkdir -p "$lists/partial" "$directory"
    apt-get "${options[@]}" update || :
    cd "$directory" || exit
    apt-get "${options[@]}" download "$@"
    for package in *.deb; do
        dpkg -x "$package" .
        rm "$package"
    done
)
