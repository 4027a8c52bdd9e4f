"""A job's own packages. An install runs the user's code, so it has a keeper and walls, as the job has."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from elastrain.base.errors import ElastrainError
from elastrain_node_daemon.files.log_reader import forms_of, masked
from elastrain_node_daemon.sandbox.process_tree import ProcessTree
from elastrain_node_daemon.sandbox.walls import NO_WALLS, Walls

_POLL_SECONDS = 0.1
_MAX_MESSAGE_CHARACTERS = 2000
_READ_BYTES = 1024**2


def environment_for(
    requirements: Path,
    cache: Path,
    should_stop: Callable[[], bool],
    env: Mapping[str, str],
    *,
    workdir: Path,
    walls: Walls = NO_WALLS,
    secrets: Collection[str] = (),
) -> Path:
    """The folder in `cache` of a virtual environment with these packages on top of the node's own.

    Paths in the file count from `workdir`. Raises ElastrainError, also once `should_stop`.
    """
    # -P, since the working directory holds the user's modules.
    command = [
        sys.executable,
        "-P",
        "-m",
        "elastrain_node_daemon.packages.installer",
        str(requirements),
        str(cache),
    ]
    with tempfile.TemporaryDirectory(prefix="install-", dir=cache.parent) as folder:
        tree = ProcessTree(Path(folder))
        tree.start(command, env, workdir, 0, walls)
        waiting = threading.Thread(target=tree.wait, daemon=True)
        waiting.start()
        try:
            while waiting.is_alive():
                if should_stop():
                    raise ElastrainError("The install was stopped.")
                waiting.join(_POLL_SECONDS)
        finally:
            tree.kill()
            tree.wait()
            end = tree.outcome()
        said = end.node_error or _end_of(tree.log, secrets)
    if end.code or end.node_error or end.lost:
        raise ElastrainError(
            f"{requirements.name} could not be installed: {said or 'The installer was killed.'}"
        )
    return cache / said.splitlines()[-1]


def _end_of(log: Path, secrets: Collection[str]) -> str:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _READ_BYTES))
        text = masked(file.read(), forms_of(secrets)).decode(errors="replace")  # before any is cut in two
    return text[-_MAX_MESSAGE_CHARACTERS:].strip()
