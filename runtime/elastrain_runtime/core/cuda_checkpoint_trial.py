"""The self-test of `cuda_checkpoint`. Run as a program, this file is the process that it is tried on."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable

from elastrain_runtime.core import cuda_checkpoint
from elastrain_runtime.core.cuda_checkpoint import DriverError

_BYTES = 64 * 2**20
_ANSWER_SECONDS = 30.0


def failure_of_trial(card_uuid: str, is_on_the_card: Callable[[int], bool]) -> str:
    """As a clause, or empty if the card has passed. `is_on_the_card` asks NVML about a process."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": card_uuid}
    pipe = subprocess.PIPE
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as holder:
        try:
            _try(holder, is_on_the_card)
        except (DriverError, OSError) as error:
            return str(error)
        finally:
            _end(holder)
    return ""


def _try(holder: "subprocess.Popen[bytes]", is_on_the_card: Callable[[int], bool]) -> None:
    _ask(holder, "fill", "the driver gives no memory")
    if not is_on_the_card(holder.pid):
        raise DriverError("NVML does not show the processes on the card, as in a container with its own pids")
    if why := cuda_checkpoint.obstacle([holder.pid]):
        raise DriverError(f"even a plain process is turned down, since {why}")
    cuda_checkpoint.move_off([holder.pid])
    holder.send_signal(signal.SIGSTOP)
    if is_on_the_card(holder.pid):
        raise DriverError("the process stayed on the card")
    holder.send_signal(signal.SIGCONT)
    cuda_checkpoint.move_back([holder.pid])
    _ask(holder, "compare", "the memory came back changed")
    _ask(holder, "unify", "the driver gives no unified memory")
    if not cuda_checkpoint.obstacle([holder.pid]):
        raise DriverError("a process with unified memory, which the driver cannot take, goes unnoticed")


def _ask(holder: "subprocess.Popen[bytes]", command: str, otherwise: str) -> None:
    assert holder.stdin and holder.stdout
    os.write(holder.stdin.fileno(), f"{command}\n".encode())
    if not select.select([holder.stdout], [], [], _ANSWER_SECONDS)[0] or holder.stdout.readline() != b"ok\n":
        raise DriverError(otherwise)


def _end(holder: "subprocess.Popen[bytes]") -> None:
    assert holder.stdin
    holder.stdin.close()
    holder.send_signal(signal.SIGCONT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        holder.wait(5)
    holder.kill()


def _hold() -> None:
    driver, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(_BYTES)
    context, address, unified = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_uint64()
    sent, arrived = os.urandom(2**20) * (_BYTES // 2**20), ctypes.create_string_buffer(_BYTES)
    for command in map(str.strip, sys.stdin):
        if command == "fill":
            has_failed = (
                driver.cuInit(0)
                or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
                or driver.cuCtxSetCurrent(context)
                or driver.cuMemAlloc_v2(ctypes.byref(address), size)
                or driver.cuMemcpyHtoD_v2(address, sent, size)
            )
        elif command == "compare":
            has_failed = driver.cuMemcpyDtoH_v2(arrived, address, size) or arrived.raw != sent
        else:
            has_failed = driver.cuMemAllocManaged(ctypes.byref(unified), size, 1)
        print("failed" if has_failed else "ok", flush=True)


if __name__ == "__main__":
    _hold()
