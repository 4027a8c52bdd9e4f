"""How long the processes that commands run should live."""

import asyncio
import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from elastrain import service_log

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1


def run_until_signalled(service: AbstractAsyncContextManager[T], on_ready: Callable[[T], None]) -> None:
    """The first SIGINT or SIGTERM leaves the block in good order. A second ends the process at once."""
    service_log.set_up()
    # A call passes between threads many times, and would wait 5 ms at each while another thread computes.
    sys.setswitchinterval(0.0005)

    async def run() -> None:
        signalled = asyncio.Event()
        is_ready = False

        def on_signal(number: int) -> None:
            if signalled.is_set() or not is_ready:
                os._exit(128 + number)
            signalled.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        async with service as started:
            is_ready = True
            on_ready(started)
            await signalled.wait()

    asyncio.run(run())


def ends_with_parent() -> Callable[[], None]:
    """For `preexec_fn`: the child gets SIGTERM when this thread ends, even by SIGKILL."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
