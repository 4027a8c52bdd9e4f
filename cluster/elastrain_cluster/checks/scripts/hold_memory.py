"""`hold_memory.py MIB FILE` takes device memory past any hook, until FILE exists or a minute is up."""

import ctypes
import os
import sys
import time

_PIECE_MIB = 64


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := getattr(driver, function)(*arguments):
        sys.exit(f"{function} failed with CUDA error {status}.")


def main(mib: int, until: str) -> None:
    held = []
    if os.getenv("CUDA_VISIBLE_DEVICES"):
        driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        _call(driver, "cuInit", 0)
        _call(driver, "cuDeviceGet", ctypes.byref(device), 0)
        _call(driver, "cuCtxCreate_v2", ctypes.byref(context), 0, device)
        for _ in range(mib // _PIECE_MIB):
            _call(driver, "cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(_PIECE_MIB << 20))
    else:
        held += [b"x" * (_PIECE_MIB << 20) for _ in range(mib // _PIECE_MIB)]
    deadline = time.monotonic() + 60
    while not os.path.exists(until) and time.monotonic() < deadline:
        time.sleep(0.05)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
