"""Starts TensorBoard, and feeds it."""

import contextlib
import importlib.util
import json
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from elastrain.base.errors import (
    AuthenticationError,
    ElastrainError,
    InvalidInputError,
    PermissionDeniedError,
    explained,
)
from elastrain.base.job_status import JobStatus
from elastrain.sdk.session import Session
from elastrain.sdk.tensorboard.mirror import Mirror

_ROUND_SECONDS = 2.0


class TensorBoard:
    """It follows some jobs on 127.0.0.1, until it is closed. Get one from `Client.tensorboard`."""

    def __init__(self, session: Session, find_jobs: Callable[[], list[JobStatus]], port: int) -> None:
        if not 0 <= port < 65536:
            raise InvalidInputError(f"{port} is no port. Give one from 1 to 65535.")
        for job in (job for job in find_jobs() if job.seed is None):  # only its owner and admins see that
            raise PermissionDeniedError(f"Job {job.id} belongs to {job.user}.")
        if not importlib.util.find_spec("tensorboard"):
            raise ElastrainError("This needs TensorBoard on this machine. Run `pip install tensorboard`.")
        self._session, self._find_jobs = session, find_jobs
        self._is_over = threading.Event()
        self._failure: ElastrainError | None = None
        self._told: set[str] = set()
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="elastrain-tensorboard-")))
            self._runs = scratch / "runs"
            self._runs.mkdir()
            self._url = self._start(stack, scratch / "log", port)
            self._thread = threading.Thread(target=self._follow, args=[stack.pop_all()], daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        """Its path is a secret, since others on this machine can reach its port."""
        return self._url

    def wait(self) -> None:
        """Until it is closed. Raises if it has ended by itself, as it does when the token is revoked."""
        while self._thread.is_alive():
            self._thread.join(0.2)
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._is_over.set()
        self._process.kill()
        self._thread.join()

    def _start(self, stack: contextlib.ExitStack, log: Path, port: int) -> str:
        command = [sys.executable, "-P", str(Path(__file__).with_name("server.py"))]
        with log.open("w") as complaints:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=complaints,
                start_new_session=True,
            )
        stack.enter_context(contextlib.suppress(BrokenPipeError))
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        self._tell_it({"logdir": str(self._runs), "port": port, "path_prefix": f"/{secrets.token_hex(16)}"})
        assert self._process.stdout is not None
        said = json.loads(self._process.stdout.readline() or "{}")
        if "url" not in said:
            cause = said.get("error") or log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ElastrainError(f"TensorBoard did not start: {cause}")
        return str(said["url"])

    def _tell_it(self, content: object) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(content).encode() + b"\n")
        self._process.stdin.flush()

    def _follow(self, stack: contextlib.ExitStack) -> None:
        mirrors: dict[str, Mirror] = {}
        with stack:
            try:
                while not self._is_over.is_set():
                    began = time.monotonic()
                    self._make_a_round(mirrors)
                    self._is_over.wait(max(_ROUND_SECONDS, time.monotonic() - began))
            except (AuthenticationError, PermissionDeniedError) as error:
                self._failure = error
            except (OSError, ValueError) as error:  # gRPC raises ValueError once the client is closed
                if not self._is_over.is_set():
                    cause = explained(error) if isinstance(error, OSError) else error
                    self._failure = ElastrainError(f"TensorBoard has stopped. {cause}")

    def _make_a_round(self, mirrors: dict[str, Mirror]) -> None:
        if self._process.poll() is not None:
            raise ChildProcessError("Its process has ended")
        jobs = []
        with self._remarking("The jobs cannot be listed."):
            jobs = self._find_jobs()
        for job in (job for job in jobs if not self._is_over.is_set()):
            mirror = mirrors[job.id] = mirrors.get(job.id) or Mirror(self._session, job, self._runs)
            folder = mirror.folder / ("reported" if job.run == 1 else f"reported in run {job.run}")
            with self._remarking(f"Job {job.id} may not be up to date."):
                for row in mirror.new_rows(job):
                    seconds = row.create_time.ToMilliseconds() / 1000
                    self._tell_it({"folder": str(folder), "row": [seconds, row.step, dict(row.values)]})
                mirror.copy_event_files(job)

    @contextlib.contextmanager
    def _remarking(self, consequence: str) -> Iterator[None]:
        """The next round tries again."""
        try:
            yield
        except (AuthenticationError, PermissionDeniedError):
            raise
        except ElastrainError as error:
            if (sentence := f"{consequence} {error}") not in self._told:
                self._told.add(sentence)
                self._session.remark(sentence)
