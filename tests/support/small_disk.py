"""A disk that is safe to fill: a small tmpfs, in a mount namespace of its own."""

import contextlib
import errno
import os
import subprocess
import threading
from pathlib import Path

from tests.support.tools import lacking, require


class SmallDisk:
    """Commands that begin with `prefix` find it at `path`. This process finds it at `view`."""

    def __init__(self, path):
        self.path = path

    def __enter__(self):
        self.path.mkdir()
        is_root = os.geteuid() == 0
        mount = 'mount -t tmpfs -o size=96m tmpfs "$0" && echo mounted && exec cat'
        self._holder = subprocess.Popen(
            [require("unshare"), "--mount", *([] if is_root else ["-r"]), "sh", "-c", mount, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            self._holder.communicate()
            lacking("the right to make a mount namespace")
        as_user = [] if is_root else ["--user", "--preserve-credentials"]
        self.prefix = [require("nsenter"), f"--target={self._holder.pid}", "--mount", *as_user]
        self.view = Path(f"/proc/{self._holder.pid}/root{self.path}")
        assert self.view.stat().st_dev != self.path.stat().st_dev
        return self

    def __exit__(self, *exception):
        self._holder.communicate()

    @contextlib.contextmanager
    def full(self):
        """Whatever is freed meanwhile is taken too."""
        done = threading.Event()

        def keep_full():
            while not done.wait(0.02):
                _fill(filler)

        with (self.view / "filler").open("wb", buffering=0) as filler:
            _fill(filler)
            thread = threading.Thread(target=keep_full)
            thread.start()
            try:
                yield
            finally:
                done.set()
                thread.join()
                (self.view / "filler").unlink()


def _fill(file):
    try:
        while True:
            file.write(bytes(2**18))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
