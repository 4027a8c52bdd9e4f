"""Notes which files the script's Python code opens for reading, from the moment that this is imported.

It needs only the standard library, so that the hook can load it before the script begins.
"""

import os
import sys
import threading

MAX_FILES = 100_000
MAKING_THREADS = "make batches"
"""How the names begin of the threads in which an added worker makes batches."""

_NOT_DATA = (".py", ".pyc", ".so", ".pth")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", os.path.dirname(os.__file__))

_opened: dict[str, None] = {}


def take() -> list[str]:
    """Those that were opened since the last call, in order."""
    global _opened
    taken, _opened = _opened, {}
    return list(taken)


def add(names: list[str]) -> None:
    """Those that another process has opened for this one."""
    _opened.update(dict.fromkeys(names[: max(MAX_FILES - len(_opened), 0)]))


def is_data(path: str) -> bool:
    return not (path.endswith(_NOT_DATA) or path.startswith(_SYSTEM) or "-packages/" in path)


def _note(event: str, arguments: tuple[object, ...]) -> None:
    if event != "open" or len(_opened) >= MAX_FILES:
        return
    path, _, flags = arguments
    if isinstance(path, str | bytes | os.PathLike) and isinstance(flags, int) and not flags & os.O_ACCMODE:
        # A framework's threads run the input's code. Python's other threads do other work, such as saving.
        thread = threading.current_thread()
        is_the_scripts = thread is threading.main_thread() or thread.name.startswith(
            ("Dummy", MAKING_THREADS)
        )
        if is_the_scripts and is_data(name := os.fsdecode(path)):
            _opened[name] = None


sys.addaudithook(_note)
os.register_at_fork(after_in_child=take)
