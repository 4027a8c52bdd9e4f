"""A cluster in which every part can fail: services, NATS, the database, nodes, links, disks and clocks."""

import contextlib
import hmac
import json
import secrets
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.cluster import Cluster, kill_tree
from tests.support.link import Link
from tests.support.postgres import Postgres
from tests.support.small_disk import SmallDisk
from tests.support.tools import free_port, require
from tests.support.waiting import is_running, wait_for

SERVICES = ("job-manager", "gpu-expander", "mem-controller", "planner")
NODES = ("one", "two")
SLOTS = 4


class Process(NamedTuple):
    """A worker, as its node's disk shows it."""

    node: str
    job_id: str
    worker_id: int
    pid: int
    keeper: int


class Rig(Cluster):
    def __init__(self, folder, *, on_postgres, node_timeout, patience=180):
        super().__init__(folder)
        self.on_postgres = on_postgres
        self._node_timeout, self.patience = node_timeout, patience
        self._tokens = {kind: secrets.token_hex(16) for kind in ("admin", "join", "service")}
        self._started_at = {}
        """Where each process's latest start begins in its log."""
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
        return wait_for(lambda: condition() or time.sleep(0.05), self.patience, describe)

    def start(self, name, *command):
        log = self.folder / f"{name}.log"
        self._started_at[name] = log.stat().st_size if log.exists() else 0
        super().start(name, *command)

    def revive(self, name):
        """As systemd would, if a fault kept the process from starting. One that had started may not die."""
        if self.processes[name].poll() is not None:
            assert not self._is_ready(name), f"{name} has died: {self.log(name)[-3000:]}"
            self.start(name)

    def heal(self):
        for name in ("nats", *SERVICES, *NODES):
            self.wait_for(
                lambda name=name: self.revive(name) or self._is_ready(name),
                lambda name=name: self.log(name)[-3000:],
            )

    def _is_ready(self, name):
        ready = b"Server is ready" if name == "nats" else b" joined " if name in NODES else b" listens on "
        with (self.folder / f"{name}.log").open("rb") as log:
            log.seek(self._started_at[name])
            return any(ready in line for line in log)

    def set_clock(self, machine, offset_seconds):
        """For Elastrain's processes there. The real clock is never touched."""
        (draft := self.folder / "next.clock").write_text(str(offset_seconds))
        draft.replace(self._clock(machine))

    def worker_token(self, worker):
        key = (self.disks["head"].view / "cluster/signing-key").read_text().strip()
        subject = f"worker:{worker.worker_id}"
        return f"{subject}:{hmac.new(key.encode(), subject.encode(), 'sha256').hexdigest()}"

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def workers(self):
        """Those that are alive."""
        found = []
        for node in NODES:
            with contextlib.suppress(FileNotFoundError):
                for folder in list((self.disks[node].view / "nodes" / node / "workers").iterdir()):
                    with contextlib.suppress(FileNotFoundError, psutil.Error):
                        started = json.loads((folder / "started.json").read_text())
                        job_id = psutil.Process(started["pid"]).environ().get("ELASTRAIN_JOB_ID")
                        worker_id = int(folder.name.rpartition("-")[2])
                        found.append(Process(node, job_id, worker_id, started["pid"], started["keeper"]))
        return [worker for worker in found if is_running(worker.keeper)]

    def move_to_postgres(self):
        """By a backup of the running cluster. The nodes and their workers go on."""
        assert self.on_head("backup", self.folder / "backup.tar").wait() == 0, self.log("command")
        self.kill("job-manager")
        self.env["ELASTRAIN_DATABASE_URL"], self.on_postgres = self.postgres.new_database(), True
        assert self.on_head("restore", self.folder / "backup.tar", "--replace").wait() == 0, self.log(
            "command"
        )
        self.start("job-manager")
        self.heal()

    def on_head(self, *arguments):
        """Starts a command beside the job manager, and returns its process."""
        self.start("command", *self._on("head"), *arguments)
        return self.processes["command"]

    def _on(self, machine):
        disk = self.disks[machine]
        program = [sys.executable, "-P", Path(__file__).with_name("jumping_clock.py"), self._clock(machine)]
        return [*disk.prefix, "env", f"ELASTRAIN_HOME={disk.path}", f"TMPDIR={self.folder}", *program]

    def _clock(self, machine):
        return self.folder / f"{machine}.clock"

    def _start_everything(self):
        for machine in self.disks:
            self.set_clock(machine, 0)
        listen = {name: f"127.0.0.1:{port}" for name, port in self.ports.items()}
        self.address = self.env["ELASTRAIN_ADDRESS"] = listen["job-manager"]
        self.env |= {f"ELASTRAIN_{kind.upper()}_TOKEN": token for kind, token in self._tokens.items()}
        self.env["ELASTRAIN_NATS_URL"] = f"nats://{listen['nats']}"
        if self.on_postgres:
            self.env["ELASTRAIN_DATABASE_URL"] = self.postgres.new_database()
        nats = ["-js", "-sd", self.folder / "nats", "-a", "127.0.0.1", "-p", self.ports["nats"]]
        self.start("nats", require("nats-server"), *nats)
        flags = {
            "job-manager": [
                "--node-timeout",
                self._node_timeout,
                "--dashboard-port",
                "0",
                "--keep-files",
                "30d",
            ],
            "gpu-expander": ["--mem-controller", listen["mem-controller"], "--interval", "1s"],
        }
        for name in SERVICES:
            self.start(name, *self._on("head"), "serve", name, "--listen", listen[name], *flags.get(name, []))
        for name in NODES:
            place = ["--name", name, "--job-manager", self.links[name].address, "--no-isolate-users"]
            self.start(name, *self._on(name), "serve", "node", *place, "--slots", SLOTS, "--grace", "5s")
        self.heal()
        self.admin.whoami()

    def _kill_workers(self):
        for worker in self.workers():
            with contextlib.suppress(psutil.Error):
                kill_tree(psutil.Process(worker.keeper))
