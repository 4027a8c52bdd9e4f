"""A real Podman, with storage of its own, in network and mount namespaces that the test makes."""

import contextlib
import ctypes
import functools
import io
import os
import platform
import re
import shlex
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.link import Link
from tests.support.tools import ROOT, SEARCH_PATH, lacking, require
from tests.support.waiting import wait_for

TOOLS = ROOT / ".tools/containers"
DEBIAN = TOOLS / "debian"

_SETTINGS = f"""
[containers]
# Podman's own are higher than root may set in some sandboxes.
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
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
helper_binaries_dir = ["{DEBIAN}/usr/lib/podman"]
"""
# Podman's service looks for its init in one place, whatever the settings say.
_MOUNTS = f"""
mount -t tmpfs -o mode=755 tmpfs /run
install -D {shlex.quote(str(DEBIAN))}/usr/bin/catatonit /run/libexec/podman/catatonit
mount -t overlay -o lowerdir=/run/libexec:/usr/libexec overlay /usr/libexec
"""


class Podman:
    def __init__(self, folder, storage=None, *, has_own_network=True):
        """Its own network leads nowhere. Only a build does without one, in order to fetch packages."""
        if os.geteuid() != 0 or not (TOOLS / "is-whole").exists():
            lacking("root, and Podman from scripts/fetch_container_tools.sh")
        self.folder, self._has_own_network = folder, has_own_network
        self._servers, self._links = [], contextlib.ExitStack()
        self.env = os.environ | {"PATH": f"{folder / 'bin'}{os.pathsep}{SEARCH_PATH}"}
        self._write_settings(storage or folder / "storage")

    def __enter__(self):
        kinds = ["--mount", *["--net"] * self._has_own_network]
        hold = f"{_MOUNTS}{'ip link set lo up; ' * self._has_own_network}echo ready; exec cat"
        self._holder = subprocess.Popen(
            [require("unshare"), *kinds, "sh", "-ec", hold],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that it outlasts a Ctrl-C, after which the test tidies up
        )
        assert self._holder.stdout.readline() == b"ready\n"
        enter = shlex.join([require("nsenter"), f"--target={self._holder.pid}", *kinds])
        self.inside = ["sh", "-c", f'exec {enter} env -C "$PWD" "$@"', "sh"]
        """Put before a command, it runs that in the namespaces."""
        return self

    def __exit__(self, *exception):
        try:
            self("rm", "--all", "--force", "--volumes", "--time=0")
        finally:
            self._links.close()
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

    def in_network(self, function):
        """Calls it in a thread that is in the network namespace, as the threads that it starts will be."""

        def enter_and_call():
            with open(f"/proc/{self._holder.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_call).result()

    def forward(self, port):
        """An address on this process's loopback that leads to a port on the namespace's."""
        link = Link(port)
        return self.in_network(lambda: self._links.enter_context(link)).address

    def wrap(self, *command):
        """A program that runs the command in the namespaces."""
        path = self.folder / f"wrapped-{len(list(self.folder.glob('wrapped-*')))}"
        path.write_text(f'#!/bin/sh\nexec {shlex.join([*self.inside, *map(str, command)])} "$@"\n')
        path.chmod(0o755)
        return str(path)

    def path_of(self, path):
        """Where this process finds a file of the mount namespace."""
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def has(self, image):
        return self.run("podman", "image", "exists", image, check=False).returncode == 0

    def make_small_image(self, name, programs=(), files=None, changes=(), libraries=()):
        """Of BusyBox, these programs of the machine's with their libraries, and files by their text."""
        busybox, packed = DEBIAN / "bin/busybox", io.BytesIO()
        copied = {"bin/busybox": busybox} | {f"usr/local/bin/{Path(each).name}": each for each in programs}
        copied |= {str(path)[1:]: path for path in libraries}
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

    def make_image_for(self, name, python):
        """It has only the C library, for a Python from conda-forge that a job mounts."""
        names = ["c.so.6", "m.so.6", "dl.so.2", "rt.so.1", "util.so.1", "pthread.so.0", "mvec.so.1"]
        libraries = [Path(f"/lib/{platform.machine()}-linux-gnu/lib{each}") for each in names]
        self.make_small_image(
            name,
            ["/bin/true"],
            changes=[f"ENV=PATH={python.parent}:/bin"],
            libraries=filter(Path.exists, libraries),
        )

    def _write_settings(self, storage):
        settings, programs = self.folder / ".config/containers", self.folder / "bin"
        settings.mkdir(parents=True)
        programs.mkdir()
        # Podman clears the monitor's variables, which the Podman that the monitor runs at the end needs.
        (settings / "containers.conf").write_text(f'{_SETTINGS}conmon_path = ["{programs}/conmon"]\n')
        (settings / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        (settings / "registries.conf").write_text('[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n')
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
            ("conmon", "usr/bin/conmon"),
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
