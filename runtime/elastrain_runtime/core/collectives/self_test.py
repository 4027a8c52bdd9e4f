"""Tries NCCL on this machine's first card. A node runs this in a process of its own, which may well crash.

Its arguments are the library, and optionally the driver's. It exits with 0, or with the cause.
"""

import ctypes
import os
import sys
import time

from elastrain_runtime.core.collectives.cuda import Cuda, CudaError, Memory
from elastrain_runtime.core.collectives.nccl import Communicator, new_unique_id

_BYTES = 2**20 + 3
_SECONDS = 60.0


def try_nccl(cuda: Cuda) -> None:
    """Raises CudaError."""
    deadline = time.monotonic() + _SECONDS

    def check() -> None:
        if time.monotonic() > deadline:
            raise CudaError(f"NCCL did not finish a copy within {_SECONDS:g} s")

    source, target = ctypes.c_uint64(), ctypes.c_uint64()
    sent, arrived = os.urandom(_BYTES), ctypes.create_string_buffer(_BYTES)
    for address in (source, target):
        cuda.driver("MemAlloc_v2", address, _BYTES)
    cuda.driver("MemcpyHtoD_v2", source, sent, _BYTES)
    cuda.driver("MemcpyDtoH_v2", arrived, source, 1)  # the copy above may return before it has ended
    communicator = Communicator(cuda, new_unique_id(cuda), 0, 1)
    try:
        communicator.copy([(0, Memory(source.value, _BYTES))], [(0, Memory(target.value, _BYTES))], check)
        communicator.wait(check)
    finally:
        communicator.abort()
    cuda.driver("MemcpyDtoH_v2", arrived, target, _BYTES)
    if arrived.raw != sent:
        raise CudaError("NCCL changed the bytes that it copied")


if __name__ == "__main__":
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    try:
        try_nccl(Cuda(*sys.argv[1:]))
    except CudaError as error:
        sys.exit(str(error))
