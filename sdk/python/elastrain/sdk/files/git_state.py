"""Which commit a working directory is at."""

import contextlib
import subprocess
from pathlib import Path

from elastrain.v1.job_pb2 import GitState

_PATIENCE_SECONDS = 10
# These are never uploaded, and `run` itself makes the first.
_NO_CHANGES = ("elastrain-outputs", "__pycache__", ".ipynb_checkpoints", ".venv")


def git_state(folder: Path) -> GitState | None:
    """None outside a repository, and before its first commit."""
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None
    left_out = [f":(top,exclude,glob)**/{name}/**" for name in _NO_CHANGES]
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-ahead-behind"]
    try:
        said = subprocess.run(
            [*command, "--untracked-files=normal", "--", ":(top)", *left_out],
            cwd=folder,
            capture_output=True,
            check=True,
            timeout=_PATIENCE_SECONDS,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return _commit_alone(folder)
    lines = said.decode(errors="replace").splitlines()
    headers = dict(line[2:].partition(" ")[::2] for line in lines if line.startswith("# "))
    commit, branch = headers.get("branch.oid", ""), headers.get("branch.head", "")
    if not commit.isalnum():
        return None
    return GitState(
        commit=commit, branch=branch.removeprefix("(detached)")[:255], clean=len(lines) == len(headers)
    )


def _commit_alone(folder: Path) -> GitState | None:
    """Where git is missing, or refuses the folder."""
    from dulwich.repo import Repo

    with (
        contextlib.suppress(Exception),
        Repo.discover(folder) as repository,
    ):  # its errors have no common base
        return GitState(commit=repository.head().decode())
    return None
