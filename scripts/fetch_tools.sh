#!/usr/bin/env bash
# Puts the servers and tools that the tests use into .tools/bin, where this machine lets it.
# It needs no root, and never fails: a test whose tool is missing says so itself.
set -u
cd "$(dirname "$0")/.." || exit
tools=$PWD/.tools
mkdir -p "$tools/bin"
has() { PATH="$tools/bin:$PATH:/usr/sbin" command -v "$1" >/dev/null; }

# Each program, and its package.
declare -A debian=([nats-server]=nats-server [prometheus]=prometheus [promtool]=prometheus)
declare -A conda_forge=(
  [jaeger-all-in-one]=jaeger [docker-compose]=docker-compose [etcd]=etcd [kube-apiserver]=kubernetes-server
  [kubectl]=kubernetes-client [postgres]=postgresql [pg_isready]=postgresql
)

missing_packages() {
  local -n packages=$1
  for program in "${!packages[@]}"; do has "$program" || echo "${packages[$program]}"; done | sort -u
}

# link FOLDER PROGRAM...
link() {
  for program in "${@:2}"; do
    found=$(find "$1" -name "$program" -type f -perm -u+x -not -path '*/init.d/*' 2>/dev/null | head -n 1)
    [ -z "$found" ] || ln -sf "$found" "$tools/bin/$program"
  done
}

from_debian() {
  local scratch=$tools/apt
  mkdir -p "$scratch/lists/partial" "$scratch/cache/archives/partial"
  local apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache"
    -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  for package in "$@"; do
    (cd "$scratch" && "${apt[@]}" download "$package" && dpkg -x "$package"_*.deb "$tools/servers")
  done
  link "$tools/servers" "${!debian[@]}"
  rm -rf "$scratch"
}

from_conda_forge() {
  local verb=create
  [ ! -d "$tools/conda/conda-meta" ] || verb=install
  # kubectl must be of the server's version, which one from elsewhere on the machine need not be.
  [[ $* != *kubernetes-server* ]] || set -- "$@" kubernetes-client
  micromamba "$verb" --quiet --yes --prefix "$tools/conda" --override-channels --channel conda-forge "$@" >/dev/null
  link "$tools/conda" "${!conda_forge[@]}"
}

# python_environment NAME PACKAGE...
python_environment() {
  [ -e "$tools/pythons/$1/is-whole" ] || ! has micromamba || {
    micromamba create --quiet --yes --prefix "$tools/pythons/$1" --override-channels --channel conda-forge \
      "${@:2}" >/dev/null && touch "$tools/pythons/$1/is-whole"
  }
}

# Debian keeps PostgreSQL's server off the PATH.
has postgres || link /usr/lib/postgresql postgres

mapfile -t wanted < <(missing_packages debian)
[ ${#wanted[@]} -gt 0 ] && has apt-get && from_debian "${wanted[@]}" &
mapfile -t wanted < <(missing_packages conda_forge)
[ ${#wanted[@]} -gt 0 ] && has micromamba && from_conda_forge "${wanted[@]}"
# The ends of the ranges that the two installs claim.
for version in 3.11 3.13 3.14; do python_environment "$version" "python=$version"; done
# The oldest libraries that a job's own Python may have. It has no Elastrain, and no cloudpickle.
python_environment oldest-torch python=3.12 pip 'pytorch=2.6.0=cpu_generic*' numpy
oldest=$tools/pythons/oldest-torch
[ ! -e "$oldest/is-whole" ] || [ -e "$oldest/has-trainers" ] || {
  "$oldest/bin/python" -m pip install --quiet transformers==5.0.0 accelerate==1.12.0 lightning==2.4.0 &&
    touch "$oldest/has-trainers"
}
wait

for program in "${!debian[@]}" "${!conda_forge[@]}" systemd-analyze wget unshare nsenter; do
  has "$program" || echo "Could not get $program; the tests that need it will be skipped." >&2
done
