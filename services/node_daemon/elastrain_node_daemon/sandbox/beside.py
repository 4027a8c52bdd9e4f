"""Runs a command beside a plain worker: `python -I -S beside.py WORKER COMMAND...`

It gets the worker's cgroups, namespaces, account and variables. WORKER is JSON, and holds no secret.
"""

import ctypes
import json
import os
import signal
import sys
import warnings  # noqa: F401 - execvpe imports it, by when the account may be unable to read Python's files

sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
from elastrain_node_daemon.sandbox import confinement, processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


def main(worker: "dict[str, Any]", argv: list[str]) -> int:
    env = _enter(worker)
    if (child := os.fork()) == 0:  # only a child is in the worker's pid namespace
        _become(worker, argv, env)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: os.kill(child, number))
    for from_the_terminal in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(from_the_terminal, signal.SIG_IGN)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return 128 - code if code < 0 else code


def _enter(worker: "dict[str, Any]") -> dict[bytes, bytes]:
    pid = worker["pid"]
    kinds = ["user"] * bool(os.geteuid()) + ["ipc", "pid", "mnt"] if worker["has_mounts"] else []
    namespaces = [
        os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
        for kind in kinds
        if processes.namespace_of(pid, kind) != processes.namespace_of("self", kind)
    ]
    with open(f"/proc/{pid}/environ", "rb") as file:
        pairs = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    if processes.birth_of(pid) != worker["birth"]:
        raise ProcessLookupError("it has ended")
    for cgroup in worker["cgroups"]:
        confinement.join_cgroup(cgroup)
    for namespace in namespaces:
        if _libc.setns(namespace, 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return {name: value for name, equals, value in pairs if name and equals}


def _become(worker: "dict[str, Any]", argv: list[str], env: dict[bytes, bytes]) -> None:
    try:
        if worker["has_mounts"] or worker["account"] is not None:
            confinement.drop_rights(worker["account"])
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # a change of account would clear it
        if worker["umask"] is not None:
            os.umask(worker["umask"])
        os.chdir(worker["cwd"])
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        os.write(2, f"elastrain: cannot run {argv[0]}: {error.strerror}\n".encode(errors="replace"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    try:
        sys.exit(main(json.loads(sys.argv[1]), sys.argv[2:]))
    except OSError as failure:
        print(f"elastrain: cannot join the worker: {failure}", file=sys.stderr)
        sys.exit(125)
