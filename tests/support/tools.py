import os
import shutil
import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
SEARCH_PATH = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"], "/usr/sbin"])


def require(program):
    return shutil.which(program, path=SEARCH_PATH) or lacking(program)


def lacking(what):
    (pytest.fail if os.getenv("CI") == "true" else pytest.skip)(f"needs {what}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
