"""What these programs know of the job around them."""

from __future__ import annotations

import contextlib
import os

from elastrain_runtime.interactive.frames import ACTIVITY_FILE


def worker_folder() -> str:
    return os.environ["ELASTRAIN_WORKER_DIR"]


def note_activity() -> None:
    """The daemon watches this file's date, to tell whether the job is idle."""
    with contextlib.suppress(OSError):
        os.close(os.open(path := os.path.join(worker_folder(), ACTIVITY_FILE), os.O_CREAT, 0o600))
        os.utime(path)


def make_at_home() -> None:
    """For what a person starts by hand."""
    # Else a script would be taken for the job's own, and go on from its checkpoint or spoil it.
    os.environ["ELASTRAIN_RESIZE"] = "restart"
    os.environ.setdefault("SHELL", "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh")
    if not any(os.getenv(name) for name in ("LANG", "LC_ALL", "LC_CTYPE")):
        os.environ["LC_CTYPE"] = "C.UTF-8"
    # A job's account is in no password file, so bash would greet it with "I have no name!".
    prompt = f"PS1='job {os.environ['ELASTRAIN_JOB_ID']}:\\W\\$ '; unset PROMPT_COMMAND"
    os.environ.setdefault("PROMPT_COMMAND", prompt)
    with contextlib.suppress(OSError, KeyError):
        os.makedirs(os.environ["HOME"], mode=0o700, exist_ok=True)


def descendants_of(root: int) -> list[int]:
    """Each before its children. In a pid namespace, all descend from 0."""
    children: dict[int, list[int]] = {}
    for name in sorted(filter(str.isdecimal, os.listdir("/proc")), key=int):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2] or [b"Z", b"0"]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(name))
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found
