import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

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
