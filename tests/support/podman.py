"""A real Podman, with storage of its own, in network and mount namespaces that the test makes."""

import functools
import io
import os
import platform
import re
import shlex
import subprocess
import tarfile
from pathlib import Path

from tests.support.tools import ROOT, SEARCH_PATH, lacking, require
from tests.support.waiting import wait_for

TOOLS = ROOT / ".tools/containers"
DEBIAN = TOOLS / "debian"

_SETTINGS = f"""
[containers]
# Podman's own are higher than root may set in some sandboxes.
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
init_path = "{DEBIAN}/usr/bin/catatonit"
seccomp_profile = "{DEBIAN}/usr/share/containers/seccomp.json"
log_driver = "k8s-file"
[network]
network_backend = "netavark"
network_config_dir = "/run/networks"
[engine]
# crun refuses a machine that has cgroups of both versions.
runtime = "runc"
runtimes = {{runc = ["{DEBIAN}/usr/sbin/runc"]}}
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
conmon_path = ["{DEBIAN}/usr/bin/conmon"]
helper_binaries_dir = ["{DEBIAN}/usr/lib/podman"]
"""
# No name can be looked up, and no address but its own reached, from within the network namespace.
_HOLD = "mount -t tmpfs -o mode=755 tmpfs /run && ip link set lo up && echo ready && exec cat"


class Podman:
    def __init__(self, folder, storage=None, *, has_own_network=True):
        """Only a build of images does without its own network, in order to fetch packages."""
        if os.geteuid() != 0 or not (TOOLS / "is-whole").exists():
            lacking("root, and Podman from scripts/fetch_container_tools.sh")
        self.folder, self._has_own_network = folder, has_own_network
        self._servers = []
        self.env = os.environ | {"PATH": f"{folder / 'bin'}{os.pathsep}{SEARCH_PATH}"}
        self._write_settings(storage or folder / "storage")

    def __enter__(self):
        kinds = ["--mount", *["--net"] * self._has_own_network]
        hold = _HOLD if self._has_own_network else _HOLD.replace("ip link set lo up && ", "")
        self._holder = subprocess.Popen(
            [require("unshare"), *kinds, "sh", "-c", hold],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self.inside = [require("nsenter"), f"--target={self._holder.pid}", *kinds, "--wd=."]
        """Put before a command, it runs that in the namespaces."""
        return self

    def __exit__(self, *exception):
        try:
            self("rm", "--all", "--force", "--volumes", "--time=0")
        finally:
            for server in self._servers:
                server.terminate()
                server.wait()
            self._holder.communicate()

    def __call__(self, *arguments, **options):
        return self.run("podman", *arguments, **options).stdout.decode().strip()

    def run(self, *command, check=True, env=None, **options):
        words = [*self.inside, *map(str, command)]
        result = subprocess.run(words, env=self.env | (env or {}), capture_output=True, **options)
        said = (result.stdout + result.stderr).decode(errors="replace")[-6000:]
        assert not (check and result.returncode), f"{shlex.join(words[len(self.inside) :])}: {said}"
        return result

    def serve(self, name, *command):
        with (self.folder / f"{name}.log").open("a") as log:
            words = [*self.inside, *map(str, command)]
            self._servers.append(subprocess.Popen(words, env=self.env, stdout=log, stderr=log))

    @functools.cached_property
    def docker_variables(self):
        """With these, Docker's own clients talk to this Podman."""
        self.serve("api", "podman", "system", "service", "--time=0", "unix:///run/engine.sock")
        wait_for(self.path_of("/run/engine.sock").exists)
        return {"DOCKER_HOST": "unix:///run/engine.sock", "DOCKER_CONFIG": str(self.folder / "docker")}

    def path_of(self, path):
        """Where this process finds a file of the mount namespace."""
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def has(self, image):
        return self.run("podman", "image", "exists", image, check=False).returncode == 0

    def make_small_image(self, name, programs=(), files=None, changes=()):
        """Of BusyBox, these programs of the machine's with their libraries, and files by their text."""
        busybox, packed = DEBIAN / "bin/busybox", io.BytesIO()
        copied = {"bin/busybox": busybox} | {f"usr/local/bin/{Path(each).name}": each for each in programs}
        for program in programs:
            needed = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
            copied |= {path[1:]: path for path in re.findall(r"(/\S+) \(0x", needed)}
        with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
            for path, source in copied.items():
                archive.add(source, path)
            for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
                archive.addfile(_entry(f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox"))
            archive.addfile(_entry("tmp", type=tarfile.DIRTYPE, mode=0o1777))
            for path, text in (files or {}).items():
                archive.addfile(_entry(path, size=len(text), mode=0o755), io.BytesIO(text.encode()))
        self("import", *(f"--change={each}" for each in changes), "-", name, input=packed.getvalue())

    def _write_settings(self, storage):
        settings, programs = self.folder / ".config/containers", self.folder / "bin"
        settings.mkdir(parents=True)
        programs.mkdir()
        (settings / "containers.conf").write_text(_SETTINGS)
        (settings / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        (settings / "registries.conf").write_text(
            '[[registry]]\nlocation = "127.0.0.1:5000"\ninsecure = true\n'
        )
        (settings / "storage.conf").write_text(
            f'[storage]\ndriver = "overlay"\ngraphroot = "{storage}"\nrunroot = "/run/storage"\n'
        )
        libraries = f"{DEBIAN}/usr/lib/{platform.machine()}-linux-gnu"
        variables = {
            "HOME": self.folder,
            "PATH": f"{programs}:/usr/sbin:/usr/bin:/sbin:/bin",
            "LD_LIBRARY_PATH": libraries,
            "XTABLES_LIBDIR": f"{libraries}/xtables",
            "CONTAINERS_CONF": settings / "containers.conf",
            "CONTAINERS_STORAGE_CONF": settings / "storage.conf",
            "CONTAINERS_REGISTRIES_CONF": settings / "registries.conf",
        }
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        for name, path in [
            ("podman", "usr/bin/podman"),
            ("iptables", "usr/sbin/iptables-nft"),
            ("ip6tables", "usr/sbin/ip6tables-nft"),
        ]:
            program = shlex.quote(str(DEBIAN / path))
            (programs / name).write_text(f'#!/bin/sh\nexport {exports}\nexec {program} "$@"\n')
            (programs / name).chmod(0o755)


def _entry(path, **fields):
    entry = tarfile.TarInfo(path)
    for name, value in fields.items():
        setattr(entry, name, value)
    return entry
