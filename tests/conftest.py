import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.support.cluster import Cluster

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Hypothesis also draws from the literals of whichever modules are loaded, so its examples would depend on
# the tests that ran before. It has no setting for that.
assert callable(providers._get_local_constants)
providers._get_local_constants = providers.Constants

# gRPC starts its threads again in a forked child, which now and then crashes it. No child of a test uses
# that gRPC. It reads the variable once, as it is first used, so the programs under test need not inherit it.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
grpc.server(ThreadPoolExecutor())
del os.environ["GRPC_ENABLE_FORK_SUPPORT"]

# A shell starts a background command with Ctrl-C ignored, and the programs under test would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# No test may find the developer's own cluster, login or collector.
for name in [name for name in os.environ if name.startswith(("ELASTRAIN_", "OTEL_"))]:
    del os.environ[name]
os.environ |= {"TF_NUM_INTRAOP_THREADS": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTRAIN_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def _shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.up("--slots", "4", "--slot-memory", "4GiB", "--cpus", "8")
        assert cluster.json("doctor")["ok"]
        yield cluster


@pytest.fixture
def cluster(_shared_cluster, tmp_path):
    """A running embedded cluster with four idle slots, shared between tests."""
    _shared_cluster.workdir = tmp_path / "work"
    _shared_cluster.workdir.mkdir()
    yield _shared_cluster
    _shared_cluster.cancel_everything()


@pytest.fixture
def machine(tmp_path):
    """A home and a working directory of the test's own, with nothing running."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def shared_disk():
    """A folder that every user's jobs can read, as they cannot a test's own."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
