"""Deletes what a job has left."""

import os
import subprocess
from pathlib import Path


def remove_folder(folder: Path) -> None:
    """With `rm`, which gets to any depth. Python's own functions recurse, and open whole paths."""
    if os.path.lexists(folder) and _run("rm", "-rf", "--", folder):
        _run("chmod", "-R", "u+rwX", "--", folder)  # the job has left folders without write permission
        _run("rm", "-rf", "--", folder)


def _run(*command: str | Path) -> int:
    return subprocess.run(command, stderr=subprocess.DEVNULL, check=False).returncode
