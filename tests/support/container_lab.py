"""A real cluster whose services, nodes and containers all run in the namespaces of a test's Podman."""

import contextlib
import os
import tempfile
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.podman import Podman
from tests.support.waiting import wait_for

_PORT = 7410


class Lab(Cluster):
    def __init__(self, folder, podman):
        super().__init__(folder)
        self.podman, self.program = podman, podman.wrap(self.program)
        self.env["PATH"] = podman.env["PATH"]

    def up(self, *flags):
        self.cli("up", "--detach", "--no-nats", *flags)
        self.address = self.podman.forward(_PORT)

    def add_node(self, name, *flags, env=None):
        variables = {"ELASTRAIN_JOIN_TOKEN": self.token("join")} | (env or {})
        join = [self.program, "join", f"127.0.0.1:{_PORT}", f"--name={name}", *flags]
        self.start(name, "env", *(f"{key}={value}" for key, value in variables.items()), *join)
        wait_for(
            lambda: any(node.name == name and node.online for node in self.admin.nodes()),
            describe=(self.folder / f"{name}.log").read_text,
        )

    def containers(self):
        return self.podman("ps", "--all", "--format={{.Names}}").split()


@contextlib.contextmanager
def container_lab(storage=None):
    # Not under pytest's folders, which a job's own account could not enter.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        with Podman(Path(folder, "podman"), storage) as podman, Lab(Path(folder), podman) as lab:
            yield lab
