"""Prints the stacks of a job's Python processes as a WorkerStacks in JSON: `python -I -S stacks.py PY_SPY`.

It runs inside the job's walls, so py-spy reads the job's memory and files with no more than the job's rights.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))

from elastrain_runtime.interactive import surroundings

MAX_PROCESSES, MAX_THREADS, MAX_FRAMES = 64, 200, 200

_TRIES = 5  # the process runs on, so a read can find a stack half changed
_PATIENCE_SECONDS = 5
_PYTHON = re.compile(rb"/(lib)?python[0-9][^/\n]*$|/python$", re.MULTILINE)
_OUR_OWN = re.compile(r"elastrain_runtime/interactive/(terminal|stacks)\.py|sandbox/keeper\.py")
_NO_TRACING = "The node lets no process read this one. See kernel.yama.ptrace_scope."


def command_if_python(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            words = file.read(64 * 1024).decode(errors="replace").rstrip("\0").split("\0")
        with open(f"/proc/{pid}/maps", "rb") as file:
            is_python = _PYTHON.search(file.read())
    except OSError:
        return ""
    return " ".join(words) if is_python and not _OUR_OWN.search(" ".join(words[:4])) else ""


def stacks_of(pid: int, command: str, py_spy: str) -> dict[str, Any]:
    found: dict[str, Any] = {"pid": pid, "command": command}
    for _ in range(_TRIES):
        dump = [py_spy, "dump", "--json", "--nonblocking", "--full-filenames", f"--pid={pid}"]
        try:
            done = subprocess.run(dump, capture_output=True, timeout=_PATIENCE_SECONDS, env={})
        except subprocess.TimeoutExpired:
            return found | {"error": "py-spy took too long."}
        if done.returncode == 0:
            threads = sorted(json.loads(done.stdout), key=lambda each: each.get("os_thread_id") != pid)
            return found | {"threads": [_thread(each) for each in threads[:MAX_THREADS]]}
    said = " ".join(done.stderr.decode(errors="replace").split())
    return found | {"error": _NO_TRACING if "permission" in said.lower() else f"py-spy: {said[:300]}"}


def _thread(dumped: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": dumped.get("thread_name") or f"thread {dumped.get('os_thread_id') or dumped['thread_id']}",
        "active": dumped["active"],
        "frames": [
            {"function": frame["name"], "file": frame["filename"], "line": frame["line"]}
            for frame in dumped["frames"][:MAX_FRAMES]
        ],
    }


def main(py_spy: str) -> None:
    # Its parent is the keeper, which a job with processes of its own sees as 0.
    commands = {pid: command_if_python(pid) for pid in surroundings.descendants_of(os.getppid())}
    pids = [pid for pid, command in commands.items() if command]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda pid: stacks_of(pid, commands[pid], py_spy), pids[:MAX_PROCESSES]))
    left_out = (
        f"These are the first {MAX_PROCESSES} of {len(pids)} processes." if pids[MAX_PROCESSES:] else ""
    )
    json.dump({"processes": found, "error": left_out}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
