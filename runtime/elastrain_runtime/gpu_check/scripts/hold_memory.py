"""Holds memory on the first card, and says what NVML makes of that. The watchdog goes by the same figure."""

import ctypes
import os
import sys

import pynvml

_HELD_BYTES = 2**30


def main() -> None:
    driver, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    if (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(_HELD_BYTES))
    ):
        sys.exit("The driver gives no memory.")
    pynvml.nvmlInit()
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    processes = [each for card in cards for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
    seen = sum(each.usedGpuMemory or 0 for each in processes if each.pid == os.getpid())
    if seen < _HELD_BYTES:
        sys.exit("NVML does not show this process's memory. In a container, use the host's pid namespace.")
    print(f"NVML shows {seen >> 20} MiB for a process that holds {_HELD_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
