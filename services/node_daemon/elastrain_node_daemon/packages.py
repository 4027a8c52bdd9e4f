"""A job's own packages. An install runs the user's code, so all of it happens in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from elastrain.errors import ElastrainError
from elastrain_node_daemon.pip_settings import uv_variables

_POLL_SECONDS = 0.1
_MAX_MESSAGE_BYTES = 2000


def environment_for(
    requirements: Path,
    cache: Path,
    should_stop: Callable[[], bool],
    account: tuple[int, int] | None = None,
    workdir: Path | None = None,
) -> Path:
    """The folder of a virtual environment with these packages on top of the node's own.

    With an `account` (uid, gid), the installer runs under it and `cache` becomes its own. Paths in the file
    count from `workdir`, by default the file's folder. Raises ElastrainError, also once `should_stop`.
    """
    cache = cache.absolute()
    if not cache.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        cache.chmod(0o755)
    env = {name: value for name, value in os.environ.items() if not name.startswith("ELASTRAIN_")}
    env = uv_variables(env) | env
    if account:
        cache.chmod(0o700)  # it holds the user's own packages
        os.chown(cache, *account, follow_symlinks=False)
        env = {name: value for name, value in env.items() if not name.startswith("XDG_")}
        env["HOME"] = str(cache)
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as complaints:
        installer = subprocess.Popen(
            # -P, since the working directory holds the user's modules.
            [sys.executable, "-P", "-m", "elastrain_node_daemon.installer", requirements.absolute(), cache],
            cwd=workdir or requirements.parent,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=answer,
            stderr=complaints,
            start_new_session=True,
            umask=0o022,
            user=account[0] if account else None,
            group=account[1] if account else None,
            extra_groups=[] if account and os.geteuid() == 0 else None,
        )
        if _wait(installer, should_stop):
            complaints.seek(max(0, complaints.seek(0, os.SEEK_END) - _MAX_MESSAGE_BYTES))
            message = complaints.read().decode(errors="replace").strip() or "The installer was killed."
            raise ElastrainError(f"{requirements.name} could not be installed: {message}")
        answer.seek(0)
        return cache / answer.read().decode().strip()


def _wait(installer: "subprocess.Popen[bytes]", should_stop: Callable[[], bool]) -> int:
    try:
        while not should_stop():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return installer.wait(_POLL_SECONDS)
        raise ElastrainError("The install was stopped.")
    finally:
        if installer.returncode is None:
            os.killpg(installer.pid, signal.SIGKILL)
            installer.wait()
