#!/usr/bin/env bash
# Puts Podman, and what the tests make images from, into .tools/containers. It installs nothing on the machine,
# and never fails: a test whose tool is missing says so itself.
set -u
cd "$(dirname "$0")/.." || exit
folder=$PWD/.tools/containers
packages=(podman runc conmon netavark aardvark-dns catatonit iptables golang-github-containers-common
  busybox-static docker-registry debootstrap)

[ "$(cat "$folder/is-whole" 2>/dev/null)" != "${packages[*]}" ] || exit 0
if command -v apt-get >/dev/null; then
  scratch=$folder/apt
  mkdir -p "$scratch/lists/partial" "$scratch/cache/archives/partial"
  apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache"
    -o Debug::NoLocking=true -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  # This takes along the libraries that the machine lacks.
  "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends "${packages[@]}" >/dev/null &&
    find "$scratch/cache/archives" -name '*.deb' -print0 | xargs -0 -r -I {} dpkg -x {} "$folder/debian" &&
    echo "${packages[*]}" >"$folder/is-whole"
  rm -rf "$scratch"
fi
[ -e "$folder/is-whole" ] || echo "Could not get Podman; the tests that need it will be skipped." >&2
