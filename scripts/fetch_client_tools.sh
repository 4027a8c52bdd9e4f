#!/usr/bin/env bash
# Puts what the dashboard's and the SDKs' tests use into .tools: Chromium, grpcurl, and Go with its gRPC
# libraries and generators. The TypeScript SDK's packages go to its node_modules.
# It needs no root, and never fails: a test whose tool is missing says so itself.
set -u
cd "$(dirname "$0")/.." || exit
tools=$PWD/.tools
debian=$tools/debian
mkdir -p "$tools/bin"
has() { PATH="$tools/bin:$PATH" command -v "$1" >/dev/null; }
wrapper() { printf '#!/bin/sh\n%s "$@"\n' "$2" >"$tools/bin/$1" && chmod +x "$tools/bin/$1"; }

from_debian() {
  local scratch=$tools/apt-clients
  mkdir -p "$scratch/lists/partial" "$scratch/cache/archives/partial"
  local apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache"
    -o Debug::NoLocking=true -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)")
  # Left to itself, apt takes version 1.3 of the first, which cannot read the generated messages.
  local go=(golang-github-golang-protobuf-1-5-dev golang-go golang-google-grpc-dev protoc-gen-go protoc-gen-go-grpc)
  local packages=()
  has chromium || packages+=(chromium)
  has sdk-go || packages+=("${go[@]}")
  [ ${#packages[@]} -gt 0 ] || return

  "${apt[@]}" update
  # This takes along the dependencies that the machine lacks.
  "${apt[@]}" install --yes --download-only --no-install-recommends "${packages[@]}" >/dev/null &&
    find "$scratch/cache/archives" -name '*.deb' -print0 | xargs -0 -r -P 4 -I {} dpkg -x {} "$debian"
  rm -rf "$scratch"

  if [ -x "$debian/usr/lib/chromium/chromium" ]; then
    local libraries=$debian/usr/lib/$(uname -m)-linux-gnu
    wrapper chromium "LD_LIBRARY_PATH='$libraries:$libraries/pulseaudio:$debian/lib/$(uname -m)-linux-gnu' \
exec '$debian/usr/lib/chromium/chromium'"
  fi
  # Go, set to build against Debian's copies of the libraries, so that it needs no module proxy.
  for root in "$debian/usr" /usr; do
    for program in protoc-gen-go protoc-gen-go-grpc; do
      [ ! -x "$root/bin/$program" ] || ln -sf "$root/bin/$program" "$tools/bin/"
    done
    if [ -x "$root/bin/go" ] && ! has sdk-go; then
      wrapper sdk-go "GO111MODULE=off CGO_ENABLED=0 GOFLAGS= GOCACHE='$tools/go-cache' \
GOPATH='$tools/go:$debian/usr/share/gocode:/usr/share/gocode' exec '$root/bin/go'"
      mkdir -p "$tools/go/src" && ln -sfn "$PWD/sdk/go" "$tools/go/src/elastrain"
      # This fills its cache, so that no test waits for the libraries.
      "$tools/bin/sdk-go" build elastrain elastrain/gen/elastrain/v1
    fi
  done
}

from_conda_forge() {
  micromamba create --quiet --yes --prefix "$tools/grpcurl" --override-channels --channel conda-forge \
    grpcurl >/dev/null && ln -sf "$tools/grpcurl/bin/grpcurl" "$tools/bin/"
}

has apt-get && from_debian &
! has grpcurl && has micromamba && from_conda_forge &
if has npm && [ sdk/typescript/package-lock.json -nt sdk/typescript/node_modules/.package-lock.json ]; then
  npm ci --prefix sdk/typescript --ignore-scripts --silent
fi
wait

for program in chromium grpcurl sdk-go npm; do
  has "$program" || echo "Could not get $program; the tests that need it will be skipped." >&2
done
