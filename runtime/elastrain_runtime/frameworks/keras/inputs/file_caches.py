"""Lets a job write a `cache("path")` again that it left unfinished when it was stopped."""

import contextlib
import fcntl
import glob
import os
import re


def claim(prefix: str, stack: contextlib.ExitStack) -> None:
    """Until `stack` closes.

    TensorFlow refuses a cache that has a lock file, since it cannot tell whether the writer is alive. A mark
    beside it that nobody holds a lock on shows that a job was writing it, and has ended.
    """
    mark = f"{prefix}.elastrain-writing"
    was_left = os.path.exists(mark)
    if os.path.exists(f"{prefix}.index") and not was_left:
        return
    with contextlib.suppress(OSError):  # another job is writing it, or TensorFlow will say what is wrong
        os.makedirs(os.path.dirname(mark) or ".", exist_ok=True)
        file = stack.enter_context(open(mark, "a"))  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stack.callback(_remove, mark)
        for path in glob.glob(f"{glob.escape(prefix)}_0.*") if was_left else []:
            if re.fullmatch(r"_0\.(lockfile|data-\d+-of-\d+\.tempstate\d+)", path[len(prefix) :]):
                _remove(path)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)
