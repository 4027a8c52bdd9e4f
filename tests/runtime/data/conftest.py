import contextlib
import functools
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from elastrain_runtime.core.link import Link


@pytest.fixture(scope="session")
def kit():
    """Imported late, so that collecting the tests does not start TensorFlow."""
    from tests.runtime.data import kit

    return kit


@pytest.fixture(scope="session")
def pipelines():
    from tests.runtime.data import pipelines

    return pipelines


@pytest.fixture(scope="session")
def files(pipelines, tmp_path_factory):
    return pipelines.write_files(tmp_path_factory.mktemp("files"))


@pytest.fixture
def case(pipelines, files):
    return lambda name: functools.partial(getattr(pipelines, name), files)


@pytest.fixture(scope="session")
def worker_process(tmp_path_factory):
    """It has a folder of its own, and cannot import the tests. It serves each connection to its socket."""
    folder = tmp_path_factory.mktemp("worker")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        script = (Path(__file__).parent / "scripts/worker.py").read_text()
        command = [sys.executable, "-c", script, str(listener.fileno())]
        with subprocess.Popen(command, cwd=folder, pass_fds=[listener.fileno()]) as process:
            process.folder = folder
            yield process
            process.kill()


@pytest.fixture
def connect(worker_process):
    """Gives a link to another process that makes batches, for the length of the test."""

    def connect():
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(worker_process.folder / "socket"))
        return stack.enter_context(contextlib.closing(Link(connection)))

    with contextlib.ExitStack() as stack:
        yield connect
