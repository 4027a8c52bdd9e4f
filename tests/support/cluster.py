"""Drives real clusters through the real command."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from elastrain import Client
from tests.support.folders import files_in
from tests.support.tools import SEARCH_PATH, free_port, is_listening, require
from tests.support.waiting import wait_for

# For a test that waits for a node to be given up, and for no other. A lease lapses once a daemon has stood
# still for half of it, and on a busy machine a daemon takes longer than all of it to start again.
SHORT_NODE_TIMEOUT_SECONDS = 6
SHORT_NODE_TIMEOUT = f"{SHORT_NODE_TIMEOUT_SECONDS}s"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        self.workdir = folder / "work"
        self.workdir.mkdir(exist_ok=True)
        self.program = str(Path(sys.executable).with_name("elastrain"))
        self.env = os.environ | {"ELASTRAIN_HOME": str(self.home), "PATH": SEARCH_PATH}
        self.processes = {}
        self._commands = {}
        self._clients = []
        self._admin = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for client in self._clients:
            client.close()
        if (self.home / "cluster/up").exists():
            self.cli("down", "--force")
        for name in list(self.processes):
            self.kill(name)
        # Workers outlive their daemons by design. Their keepers recorded who they are.
        for started in files_in(self.folder, "workers/*/started.json"):
            with contextlib.suppress(psutil.Error, FileNotFoundError):
                keeper = psutil.Process(json.loads(started.read_text())["keeper"])
                if str(started.parent) in keeper.cmdline():
                    kill_tree(keeper)

    # Commands

    def cli(self, *arguments, code=0, env=None, text=True, **options):
        result = subprocess.run(
            [self.program, *map(str, arguments)],
            env=self.env | (env or {}),
            cwd=self.workdir,
            capture_output=True,
            text=text,
            **options,
        )
        assert result.returncode == code, f"{arguments}: {result.stdout} {result.stderr}"
        return result

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def up(self, *flags):
        self.address = self.json("up", "--detach", "--port", "0", *flags)["address"]

    # The SDK

    def token(self, kind):
        return (self.home / f"cluster/{kind}-token").read_text().strip()

    def client(self, token=None):
        self._clients.append(Client(self.address, self.token("admin") if token is None else token))
        return self._clients[-1]

    @property
    def admin(self):
        self._admin = self._admin or self.client()
        return self._admin

    def new_user(self, **settings):
        """A client, and its token."""
        token = self.admin.add_user(f"user{len(self.admin.users())}", **settings)
        return self.client(token), token

    def submit(self, command, client=None, **keys):
        return (client or self.admin).submit(command, workdir=self.workdir, **keys)

    def cancel_everything(self):
        for job in self.admin.jobs(active=True):
            with contextlib.suppress(Exception):
                self.admin.job(job.id).cancel(wait=False)
        wait_for(lambda: not self.admin.jobs(active=True))

    # Services as processes of their own

    def start(self, name, *command):
        """With no command, it starts the same one again."""
        command = self._commands[name] = command or self._commands[name]
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)), env=self.env, cwd=self.folder, stdout=log, stderr=log
            )

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def serve(self, *services, interval="1s", nats=True, node_timeout="30s", planner_flags=()):
        self.ports = {
            name: free_port() for name in ("nats", "job-manager", "gpu-expander", "mem-controller", "planner")
        }
        self.address = self.env["ELASTRAIN_ADDRESS"] = f"127.0.0.1:{self.ports['job-manager']}"
        if nats:
            server = require("nats-server")
            self.start(
                "nats",
                server,
                "-js",
                "-sd",
                self.folder / "nats",
                "-a",
                "127.0.0.1",
                "-p",
                self.ports["nats"],
            )
            self.env["ELASTRAIN_NATS_URL"] = f"nats://127.0.0.1:{self.ports['nats']}"
        flags = {
            "job-manager": ["--node-timeout", node_timeout],
            "gpu-expander": [
                "--interval",
                interval,
                "--mem-controller",
                f"127.0.0.1:{self.ports['mem-controller']}",
            ],
            "mem-controller": ["--interval", interval],
            "planner": ["--interval", interval, *planner_flags],
        }
        for group in (["job-manager"], services):
            for name in group:
                self.start(
                    name,
                    self.program,
                    "serve",
                    name,
                    "--listen",
                    f"127.0.0.1:{self.ports[name]}",
                    *flags[name],
                )
            wait_for(lambda group=group: all(is_listening(self.ports[name]) for name in group))
        self.env["ELASTRAIN_TOKEN"] = self.token("admin")

    def join(self, name, *flags):
        self.start(
            name,
            self.program,
            "join",
            self.address,
            "--token",
            self.admin.join_token(),
            "--name",
            name,
            *flags,
        )
        wait_for(lambda: any(node.name == name and node.online for node in self.admin.nodes()))


def kill_tree(root):
    for process in [*root.children(recursive=True), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def until(job, condition, seconds=120):
    """The job's first status that meets the condition."""

    def check():
        status = job.status()
        assert condition(status) or not status.ended, f"{status}\n{log_of(job)}"
        return status if condition(status) else None

    return wait_for(check, seconds, lambda: f"{job.status()}\n{log_of(job)}")


def running(job, workers=1):
    return until(job, lambda status: status.state == "running" and len(status.workers) == workers)


def succeeded(job):
    status = job.wait(300)
    assert status.state == "succeeded", f"{status}\n{log_of(job)}"
    return status


def log_of(job):
    return b"".join(job.logs()).decode(errors="replace")
