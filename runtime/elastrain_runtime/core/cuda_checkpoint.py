"""Moves other processes' GPU memory to the host and back, by the checkpoint calls of NVIDIA's driver 570.

The calls may hang or crash, so they are made in a process of their own: `python -m THIS off|on PID...`. The
driver works through a thread inside each process, which therefore must not be stopped meanwhile.
"""

import contextlib
import ctypes
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

_RUNNING, _LOCKED, _CHECKPOINTED = 0, 1, 2
_LOCK_MILLISECONDS = 30_000  # for its kernels to end
_CALL_SECONDS = 600.0
_LARGEST_PLAIN_MAPPING = 4 * 2**20  # every context maps a little of the unified memory's device for itself


class DriverError(Exception):
    """The message is a clause."""


def obstacle(pids: Sequence[int]) -> str:
    """Why the driver must not be asked to take these processes, as a clause. An error can cost a process."""
    if len(pids) > 1:
        return "several of its processes use the GPU, and the driver cannot move memory that they share"
    for pid in pids:
        try:
            maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
            threads = "".join(map(_name_of, Path(f"/proc/{pid}/task").iterdir()))
        except OSError as error:
            return f"its process cannot be looked at ({error.strerror})"
        # PyTorch loads NCCL whether or not it is used, so the library itself tells nothing.
        if "nccl" in threads.lower() or "/dev/shm/nccl" in maps:
            return "it has an NCCL communicator, on which the driver would hang"
        unified = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*/nvidia-uvm$", maps, re.MULTILINE)
        if any(int(end, 16) - int(start, 16) > _LARGEST_PLAIN_MAPPING for start, end in unified):
            return "it uses unified memory, which the driver cannot move"
    return ""


def move_off(pids: Sequence[int], env: Mapping[str, str] | None = None) -> None:
    """Both calls can be repeated, and go on from where an earlier one stopped. They raise DriverError."""
    _call("off", pids, env)


def move_back(pids: Sequence[int], env: Mapping[str, str] | None = None) -> None:
    """The card must have room, since the driver does not try a second time."""
    _call("on", pids, env)


def _name_of(thread: Path) -> str:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return (thread / "comm").read_text(errors="replace")
    return ""


def _call(verb: str, pids: Sequence[int], env: Mapping[str, str] | None) -> None:
    if not pids:
        return
    command = [sys.executable, "-I", "-S", __file__, verb, *map(str, pids)]
    try:
        ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_CALL_SECONDS)
    except subprocess.TimeoutExpired:
        raise DriverError(f"the driver did not answer within {_CALL_SECONDS:g} s") from None
    if ended.returncode:
        raise DriverError(
            ended.stderr.strip().rpartition("\n")[2] or f"the driver crashed ({ended.returncode})"
        )


class _Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise DriverError(str(error)) from None
        self._call("cuInit", 0)

    def state_of(self, pid: int) -> int:
        self._call("cuCheckpointProcessGetState", pid, ctypes.byref(state := ctypes.c_int()))
        return state.value

    def do(self, verb: str, pid: int) -> None:
        """Each call takes 64 bytes of options. Only the lock has one: its timeout, which comes first."""
        options = (ctypes.c_uint32 * 16)(_LOCK_MILLISECONDS if verb == "Lock" else 0)
        self._call(f"cuCheckpointProcess{verb}", pid, options)

    def _call(self, name: str, *arguments: object) -> None:
        if not hasattr(self._library, name):
            raise DriverError("the driver is older than 570")
        if code := getattr(self._library, name)(*arguments):
            raise DriverError(f"the driver's {name} failed with error {code}")


def _main(verb: str, pids: Sequence[int]) -> None:
    driver = _Driver()
    steps = [(_RUNNING, "Lock"), (_LOCKED, "Checkpoint")]
    goal = _CHECKPOINTED
    if verb == "on":
        steps, goal = [(_CHECKPOINTED, "Restore"), (_LOCKED, "Unlock")], _RUNNING
    for state, step in steps:
        for pid in pids:
            if driver.state_of(pid) == state:
                driver.do(step, pid)
    if any(driver.state_of(pid) != goal for pid in pids):
        raise DriverError("the driver has given its process up")


if __name__ == "__main__":
    try:
        _main(sys.argv[1], list(map(int, sys.argv[2:])))
    except DriverError as failure:
        sys.exit(str(failure))
