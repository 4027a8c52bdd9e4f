"""A cluster in which every part can fail: each service, NATS, the database, two nodes, links and disks."""

import contextlib
import json
import secrets
import time
from typing import NamedTuple

import psutil

from tests.support.cluster import Cluster
from tests.support.link import Link
from tests.support.postgres import Postgres
from tests.support.small_disk import SmallDisk
from tests.support.tools import free_port, is_listening, require
from tests.support.waiting import is_running, wait_for

SERVICES = ("job-manager", "gpu-expander", "mem-controller", "planner")
NODES = ("one", "two")
SLOTS = 4


class Process(NamedTuple):
    """A worker, as its node's disk shows it."""

    node: str
    job_id: str
    worker_id: int
    token: str
    pid: int
    keeper: int


class Rig(Cluster):
    def __init__(self, folder, *, on_postgres, node_timeout, patience=180):
        super().__init__(folder)
        self.on_postgres = on_postgres
        self._node_timeout, self._patience = node_timeout, patience
        self._tokens = {kind: secrets.token_hex(16) for kind in ("admin", "join", "service")}
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.ports = {name: free_port() for name in ("nats", *SERVICES)}
            self.postgres = stack.enter_context(Postgres())
            self.disks = {
                name: stack.enter_context(SmallDisk(self.folder / name)) for name in ("head", *NODES)
            }
            self.links = {name: stack.enter_context(Link(self.ports["job-manager"])) for name in NODES}
            stack.callback(self._kill_workers)
            stack.callback(super().__exit__)
            self._start_everything()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def token(self, kind):
        return self._tokens[kind]

    def wait_for(self, condition, describe=lambda: ""):
        """It asks seldom, since most conditions cost the job manager a call."""
        return wait_for(lambda: condition() or time.sleep(0.1), self._patience, describe)

    def restart(self, name):
        starts = self.log(name).count(ready := " joined " if name in NODES else " listens on ")
        self.start(name)
        self.wait_for(
            lambda: (
                is_listening(self.ports[name]) if name == "nats" else self.log(name).count(ready) > starts
            ),
            lambda: self.log(name)[-3000:],
        )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def workers(self):
        """Those that are alive."""
        found = []
        for node in NODES:
            with contextlib.suppress(FileNotFoundError):
                for folder in list((self.disks[node].view / "nodes" / node / "workers").iterdir()):
                    with contextlib.suppress(FileNotFoundError):
                        started = json.loads((folder / "started.json").read_text())
                        settings = json.loads((folder / "settings.json").read_text())
                        identity = [settings[key] for key in ("job_id", "worker_id", "token")]
                        found.append(Process(node, *identity, started["pid"], started["keeper"]))
        return [worker for worker in found if is_running(worker.keeper)]

    def move_to_postgres(self):
        """By a backup of the running cluster. The nodes and their workers go on."""
        self._on_head("backup", self.folder / "backup.tar")
        self.kill("job-manager")
        self.env["ELASTRAIN_DATABASE_URL"], self.on_postgres = self.postgres.new_database(), True
        self._on_head("restore", self.folder / "backup.tar", "--replace")
        self.restart("job-manager")

    def _on_head(self, *arguments):
        self.start("command", *self._on("head"), *arguments)
        assert self.processes.pop("command").wait() == 0, self.log("command")

    def _on(self, machine):
        disk = self.disks[machine]
        return [*disk.prefix, "env", f"ELASTRAIN_HOME={disk.path}", self.program]

    def _start_everything(self):
        listen = {name: f"127.0.0.1:{port}" for name, port in self.ports.items()}
        self.address = self.env["ELASTRAIN_ADDRESS"] = listen["job-manager"]
        self.env |= {f"ELASTRAIN_{kind.upper()}_TOKEN": token for kind, token in self._tokens.items()}
        self.env["ELASTRAIN_NATS_URL"] = f"nats://{listen['nats']}"
        if self.on_postgres:
            self.env["ELASTRAIN_DATABASE_URL"] = self.postgres.new_database()
        nats = ["-js", "-sd", self.folder / "nats", "-a", "127.0.0.1", "-p", self.ports["nats"]]
        self.start("nats", require("nats-server"), *nats)
        flags = {
            "job-manager": ["--node-timeout", self._node_timeout, "--dashboard-port", "0"],
            "gpu-expander": ["--mem-controller", listen["mem-controller"]],
        }
        for name in SERVICES:
            self.start(name, *self._on("head"), "serve", name, "--listen", listen[name], *flags.get(name, []))
        for name in NODES:
            place = ["--name", name, "--job-manager", self.links[name].address, "--no-isolate-users"]
            self.start(name, *self._on(name), "serve", "node", *place, "--slots", SLOTS, "--grace", "5s")
        self.wait_for(
            lambda: all(" joined " in self.log(name) for name in NODES), lambda: self.log("job-manager")
        )
        self.admin.whoami()

    def _kill_workers(self):
        for worker in self.workers():
            with contextlib.suppress(psutil.Error):
                keeper = psutil.Process(worker.keeper)
                for process in [*keeper.children(recursive=True), keeper]:
                    process.kill()
