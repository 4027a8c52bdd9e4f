"""Podman or Docker, through its command. All that differs between the two is here."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elastrain.base.errors import ElastrainError
from elastrain_node_daemon.sandbox.container import variables_for_engine

_PATIENCE_SECONDS = 600
_PROBE_SECONDS = 30
_PROXIES = [f"{kind}_proxy" for kind in ("http", "https", "ftp", "all", "no")]


@dataclass(frozen=True)
class Engine:
    name: str
    program: str

    def ask(self, *arguments: str, cwd: Path | None = None, seconds: float = _PATIENCE_SECONDS) -> str:
        try:
            result = subprocess.run(
                [self.program, *arguments],
                env=variables_for_engine(),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            raise ElastrainError(f"{self.name} did not answer in {seconds:.0f} s.") from None
        if result.returncode:
            raise ElastrainError(f"{self.name} says: {complaint_in(result.stderr)}")
        return result.stdout

    def pull_command(self, name_in_full: str) -> list[str]:
        return [self.program, "pull", f"{'docker://' * (self.name == 'podman')}{name_in_full}"]

    def own_flags(self, cards: Sequence[str], is_root: bool) -> list[str]:
        """For `run`. Each would hand on the node's proxies with their passwords, and CUDA's images ask for
        every card."""
        if self.name == "podman":
            return [
                "--http-proxy=false",
                "--env=NVIDIA_VISIBLE_DEVICES=void",
                *(f"--device=nvidia.com/gpu={uuid}" for uuid in cards),
                *["--userns=keep-id"] * (not is_root),
            ]
        return [
            *(f"--env={form}=" for name in _PROXIES for form in (name, name.upper())),
            f"--env=NVIDIA_VISIBLE_DEVICES={','.join(cards) or 'void'}",
            *[f'--gpus="device={",".join(cards)}"'] * bool(cards),
        ]


def find_engine(wanted: str | None) -> Engine | None:
    """Docker only if it is asked for, since whoever reaches its socket is root. Raises ElastrainError."""
    name = wanted or "podman"
    if name == "none" or not (wanted or shutil.which(name)):
        return None
    if not (program := shutil.which(name)):
        raise ElastrainError(f"{name} is not on the PATH.")
    engine = Engine(name, os.path.abspath(program))
    engine.ask("version", seconds=_PROBE_SECONDS)
    return engine


def complaint_in(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip() and "--help" not in line]
    return lines[-1].removeprefix("Error: ")[:1000] if lines else "nothing."
