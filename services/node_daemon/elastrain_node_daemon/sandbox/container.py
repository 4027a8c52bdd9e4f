"""A worker's container, as its keeper and its daemon handle it.

The engine is the parent of its processes. They are signalled by their pids all the same, so that a stop or
a fence works at once, also while the engine does not answer.
"""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from elastrain_node_daemon.sandbox import processes

_PATIENCE_SECONDS = 120


def variables_for_engine() -> dict[str, str]:
    """The daemon's own, since they hold the engine's settings. A job's would run its code as the daemon."""
    return {name: value for name, value in os.environ.items() if not name.startswith("ELASTRAIN_")}


class Container(NamedTuple):
    engine: str
    """The path of Podman's or Docker's command."""
    name: str
    pid: int = 0
    """Of its first process, on the host."""
    birth: int = 0

    def is_alive(self) -> bool:
        return bool(self.birth) and processes.birth_of(self.pid) == self.birth

    def process_ids(self) -> list[int]:
        """With those that `exec` has added, which do not descend from its first."""
        own = processes.namespace_of(self.pid, "pid")
        inside = [pid for pid in processes.all_pids() if own and processes.namespace_of(pid, "pid") == own]
        found = dict.fromkeys([self.pid, *inside, *processes.descendants_of(self.pid, *inside)])
        return list(found) if self.is_alive() else []

    def kill(self) -> None:
        """Returns once it is dead. The kernel ends all its processes with the first."""
        while self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            time.sleep(0.01)

    def last_state(self, env: Mapping[str, str]) -> dict[str, Any]:
        """With ExitCode and OOMKilled. Empty if the engine no longer knows it."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:  # not by `wait`, which also waits for the engine to tidy up
            said = self._ask(env, "container", "inspect", "--format={{json .State}}")
            state: dict[str, Any] = json.loads(said or "{}")
            if not state.get("Running"):
                return state
            time.sleep(0.05)
        return {}

    def remove(self) -> None:
        self.kill()
        at_once = ["--time=0"] * (os.path.basename(self.engine) == "podman")
        self._ask(variables_for_engine(), "rm", "--force", "--volumes", *at_once)

    def _ask(self, env: Mapping[str, str], *arguments: str) -> str:
        command = [self.engine, *arguments, self.name]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                command, env=env, capture_output=True, text=True, timeout=_PATIENCE_SECONDS, check=True
            ).stdout
        return ""
