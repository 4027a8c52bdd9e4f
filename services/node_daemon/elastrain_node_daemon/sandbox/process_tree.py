"""The daemon's side of a keeper: starting it, finding it again, and ending what it leaves."""

import contextlib
import dataclasses
import fcntl
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from elastrain.base.home import write_private
from elastrain.v1.node_service_pb2 import WorkerExit
from elastrain_node_daemon.sandbox import cgroups, processes
from elastrain_node_daemon.sandbox.container import Container
from elastrain_node_daemon.sandbox.walls import NO_WALLS, Walls

MARKER = "ELASTRAIN_WORKER_DIR"
OVER_MEMORY = "over-memory"
"""In the job root, from a container's first process."""


class ProcessTree:
    """All of its state is in the worker's folder, so a new daemon picks up where the last one stopped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._keeper: subprocess.Popen[bytes] | None = None
        self.log = folder / "log"
        self._overrun_bytes = 0

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def job_root(self) -> Path:
        """What the job may write. The keeper's files lie outside it, except in a folder that 0.2 made."""
        return self._folder if (self._folder / "uploaded.json").exists() else self._folder / "job"

    @property
    def inputs(self) -> Path:
        """What the job may only read."""
        return self._folder / "inputs"

    @property
    def keeper_pid(self) -> int:
        """0 unless the keeper lives."""
        return int(self._read("started.json").get("keeper", 0)) if self.is_alive() else 0

    @property
    def name(self) -> str:
        """For its container or its cgroups."""
        return f"elastrain-{self._folder.name}"

    @property
    def container(self) -> Container | None:
        fields = self._read("container.json")
        return Container(**fields) if fields else None

    @property
    def cgroups(self) -> list[Path]:
        return [Path(each) for each in self._read("cgroups.json").get("folders", [])]

    @property
    def was_started(self) -> bool:
        return (self._folder / "keeper.lock").exists()

    @property
    def pid(self) -> int:
        """The command's, or 0 while it is not known."""
        return int(self._read("started.json").get("pid", 0))

    def process_ids(self) -> list[int]:
        """As the host numbers them. Neither the keeper nor a process of the engine is among them."""
        if container := self.container:
            return container.process_ids()
        return processes.descendants_of(keeper) if (keeper := self.keeper_pid) else []

    def note_container(self, container: Container) -> None:
        """Also before it is made, so that the next daemon removes it should this one die meanwhile."""
        write_private(self._folder / "container.json", json.dumps(container._asdict()), durable=False)

    def make_cgroups(self, planned: dict[Path, dict[str, str]]) -> None:
        """The command will start in them."""
        folders = json.dumps({"folders": list(map(str, planned))})
        write_private(self._folder / "cgroups.json", folders, durable=False)
        cgroups.make(planned)

    def release(self) -> None:
        """Removes its container or its cgroups, if it has any."""
        if container := self.container:
            container.remove()
        cgroups.remove(self.cgroups)

    def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        grace_seconds: float,
        walls: Walls = NO_WALLS,
        *,
        kill_counter: Path | None = None,
        input_line: str = "",
    ) -> None:
        """It is killed as a whole once the `kill_counter` of its cgroup shows a kill for memory."""
        launch = {
            "argv": argv,
            "env": {**env, MARKER: str(self.job_root)},
            "walls": dataclasses.asdict(walls),
            "cwd": str(cwd),
            "grace_seconds": grace_seconds,
            "container": self.container,
            "cgroups": list(map(str, self.cgroups)),
            "kill_counter": str(kill_counter or ""),
            "input_line": input_line,
        }
        # The keeper holds this lock as its stderr for as long as it lives. Unlike a pid, it is never reused.
        with (self._folder / "keeper.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")), str(self._folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=lock,
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                start_new_session=True,
            )
        assert self._keeper.stdin is not None and self._keeper.stdout is not None
        with contextlib.suppress(BrokenPipeError), self._keeper.stdin:  # `outcome` tells why it is gone
            self._keeper.stdin.write(json.dumps(launch).encode())
        with self._keeper.stdout:
            self._keeper.stdout.readline()

    def is_alive(self) -> bool:
        try:
            with (self._folder / "keeper.lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def wait(self) -> None:
        with contextlib.suppress(FileNotFoundError), (self._folder / "keeper.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)

    def stop(self) -> None:
        """SIGTERM now, and SIGKILL after the grace period. Repeating it changes nothing."""
        self._signal_keeper(signal.SIGTERM)

    def kill(self) -> None:
        """With no grace."""
        self._signal_keeper(signal.SIGUSR1)

    def kill_for_overrun(self, used_bytes: int) -> None:
        """With no grace, since the memory is a neighbour's."""
        self._overrun_bytes = self._overrun_bytes or used_bytes
        with contextlib.suppress(OSError):
            write_private(self._folder / "overrun.json", json.dumps({"bytes": self._overrun_bytes}))
        self.kill()

    def _signal_keeper(self, number: signal.Signals) -> None:
        if keeper := self.keeper_pid:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(keeper).send_signal(number)

    def outcome(self) -> WorkerExit:
        """Once the keeper is gone."""
        if self._keeper:
            self._keeper.wait()
        self.release()
        if ended := self._read("exit.json"):
            return WorkerExit(
                code=ended["code"],
                stopped=ended["stopped"],
                overrun_bytes=self._overrun_bytes or self._read("overrun.json").get("bytes", 0),
                out_of_memory=bool(ended["code"]) and (self.job_root / "out-of-memory").exists(),
                over_memory=ended.get("over_memory") or os.path.lexists(self.job_root / OVER_MEMORY),
            )
        self.kill_orphans()
        lock = self._folder / "keeper.lock"
        if complaint := lock.read_text(errors="replace").strip() if lock.exists() else "":
            return WorkerExit(node_error=f"Its keeper on the node failed: {complaint.splitlines()[-1]}")
        return WorkerExit(lost=True)

    def kill_orphans(self) -> None:
        """For when the keeper or its files are gone.

        Its processes are found by a marker that they inherit.
        """
        while orphans := [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(MARKER) == str(self.job_root)
        ]:
            for process in orphans:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(orphans, timeout=0.2)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            content: dict[str, Any] = json.loads((self._folder / name).read_bytes())
        except (FileNotFoundError, ValueError):  # a power cut can leave it empty
            return {}
        return content


def process_ids_of(trees: Mapping[int, ProcessTree]) -> dict[int, list[int]]:
    """By the same keys, for those whose keepers live. Plain workers share one pass over the process table."""
    keepers = {key: pid for key, tree in trees.items() if (pid := tree.keeper_pid)}
    children = processes.children_by_parent() if keepers else {}
    return {
        key: container.process_ids()
        if (container := trees[key].container)
        else processes.take_descendants(children, keeper)
        for key, keeper in keepers.items()
    }
