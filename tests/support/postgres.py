"""A real PostgreSQL server on loopback."""

import contextlib
import itertools
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from tests.support.tools import free_port, require
from tests.support.waiting import is_running, wait_for

_NOBODY = 65534


class Postgres:
    def __init__(self, user="elastrain", password=None, port=None):
        self._programs = Path(require("postgres")).resolve().parent
        self._user, self._password = user, password or secrets.token_hex(12)
        self._numbers = itertools.count()
        self.port = port or free_port()
        # It refuses to run as root, and no other account can enter pytest's folders.
        self.folder = Path(tempfile.mkdtemp(prefix="elastrain-postgres-"))
        self._account = {"user": _NOBODY, "group": _NOBODY} if os.geteuid() == 0 else {}
        if self._account:
            os.chown(self.folder, _NOBODY, _NOBODY)

    def __enter__(self):
        (self.folder / "password").write_text(self._password)
        flags = ["--no-sync", "--no-locale", "--encoding=UTF8", "--auth=scram-sha-256", "--pwfile=password"]
        assert self._spawn("initdb", "data", "--username", self._user, *flags).wait() == 0, self._log()
        self.start()
        return self

    def __exit__(self, *exception):
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()
        shutil.rmtree(self.folder)

    def url(self, database="postgres"):
        return f"postgresql://{self._user}:{self._password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, name=None):
        name = name or f"test{next(self._numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        # Without fsync, recovery takes a moment. Killed processes still lose nothing that they wrote.
        flags = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "--shared_buffers=16MB", "--fsync=off"]
        self._server = self._spawn("postgres", "-D", "data", *flags)
        wait_for(self._answers, 300, self._log)

    def kill(self):
        """All of its processes at once, with no chance to clean up."""
        self._server.send_signal(signal.SIGSTOP)
        children = psutil.Process(self._server.pid).children()
        for process in [*children, self._server]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._server.wait()
        wait_for(lambda: not any(is_running(child.pid) for child in children))

    def _answers(self):
        assert self._server.poll() is None, self._log()
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True
        return False

    def _spawn(self, program, *arguments):
        with (self.folder / "log").open("a") as log:
            command = [self._programs / program, *arguments]
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **self._account)

    def _log(self):
        return (self.folder / "log").read_text()
