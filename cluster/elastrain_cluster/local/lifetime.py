"""How long the processes that commands run should live."""

import asyncio
import ctypes
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from elastrain.base import home
from elastrain_kit import service_log

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_INSIST_SECONDS = 30.0
_OPEN_FILES = 65536


def run_until_signalled(
    service: AbstractAsyncContextManager[T],
    on_ready: Callable[[T], None],
    objection: Callable[[T], str] = lambda started: "",
) -> None:
    """SIGINT or SIGTERM leaves the block in good order, and one more ends the process at once.

    If there is an `objection` to stopping, Ctrl-C only prints it, unless it is pressed again soon.
    """
    service_log.set_up()
    # A call passes between threads many times, and would wait 5 ms at each while another thread computes.
    sys.setswitchinterval(0.0005)
    # Each client and each worker takes a file. Jobs inherit the limit, and data loaders soon need over 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))

    async def run() -> None:
        signalled = asyncio.Event()
        is_ready, may_object = False, True
        objected_at = -math.inf

        def on_signal(number: int) -> None:
            nonlocal may_object
            if signalled.is_set() or not is_ready:
                os._exit(128 + number)
            may_object = number == signal.SIGINT and time.monotonic() - objected_at > _INSIST_SECONDS
            signalled.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        async with service as started:
            is_ready = True
            home.note_home()
            on_ready(started)
            while await signalled.wait() and may_object:
                if not (reason := await asyncio.to_thread(objection, started)):
                    break
                objected_at = time.monotonic()
                signalled.clear()
                print(f"{reason} Press Ctrl-C again to stop all the same.", file=sys.stderr, flush=True)

    asyncio.run(run())


def ends_with_parent() -> Callable[[], None]:
    """For `preexec_fn`: the child gets SIGTERM when this thread ends, even by SIGKILL."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
