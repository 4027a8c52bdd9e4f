import contextlib
import itertools
import os
import shutil
import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
SEARCH_PATH = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"], "/usr/sbin"])

# Each pytest process has its own, spaced out since a job manager also takes those four and six above its own.
_first_port = 12_000 + 2500 * (int(os.getenv("PYTEST_XDIST_WORKER", "gw7")[2:]) % 8)
_ports = itertools.cycle(range(_first_port, _first_port + 2500, 5))


def require(program):
    return shutil.which(program, path=SEARCH_PATH) or lacking(program)


def lacking(what):
    (pytest.fail if os.getenv("CI") == "true" else pytest.skip)(f"needs {what}")


def free_port():
    """From below the range that the kernel hands out, so that it stays free while its server is down."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def python_environment(name):
    """The Python of one that `make tools` has made."""
    folder = ROOT / ".tools/pythons" / name
    return folder / "bin/python" if (folder / "is-whole").exists() else lacking(f"the Python {name}")
