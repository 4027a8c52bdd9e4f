#!/usr/bin/env bash
# Puts the servers and tools that the tests use into .tools/bin, where this machine lets it.
# It needs no root, and never fails: a test whose tool is missing says so itself.
set -u
cd "$(dirname "$0")/.." || exit
tools=$PWD/.tools
mkdir -p "$tools/bin"
has() { PATH="$tools/bin:$PATH:/usr/sbin" command -v "$1" >/dev/null; }

if ! has nats-server && has apt-get; then
  mkdir -p "$tools/apt/lists/partial" "$tools/apt/cache/archives/partial"
  apt=(apt-get -qq -o "Dir::State::Lists=$tools/apt/lists" -o "Dir::Cache=$tools/apt/cache" -o APT::Sandbox::User="$(id -un)")
  (cd "$tools/apt" && "${apt[@]}" update; "${apt[@]}" download nats-server && dpkg -x nats-server_*.deb unpacked &&
    cp unpacked/usr/sbin/nats-server "$tools/bin/")
  rm -rf "$tools/apt"
fi

if ! { has jaeger-all-in-one && has docker-compose; } && has micromamba; then
  micromamba create --quiet --yes --prefix "$tools/conda" --override-channels --channel conda-forge \
    jaeger docker-compose >/dev/null
  for program in jaeger-all-in-one docker-compose; do
    found=$(find "$tools/conda" -name "$program" -type f -perm -u+x | head -n 1)
    [ -z "$found" ] || ln -sf "$found" "$tools/bin/$program"
  done
fi

for program in nats-server jaeger-all-in-one docker-compose; do
  has "$program" || echo "Could not get $program; the tests that need it will be skipped." >&2
done
