import threading
from types import SimpleNamespace

import pytest

from elastrain import ConflictError
from elastrain.cli.following import Follower
from elastrain.sdk.job import Job
from elastrain.v1 import job_pb2


@pytest.fixture
def held():
    """A job whose log stays open and silent, as a paused one's does."""
    over = threading.Event()
    state = job_pb2.Job(id="1", state=job_pb2.Job.STATE_PAUSED, held=True, reason="data.csv has changed.")
    calls = dict.fromkeys(["GetJob", "WaitJob", "ResumeJob"], lambda request: state)
    stub = SimpleNamespace(**calls, ReadLog=lambda request: [] if over.wait() else None)
    yield Job(SimpleNamespace(jobs=stub, call=lambda method, request: method(request)), "1")
    over.set()


def test_wait_resume_and_run_end_with_the_cause(held):
    for call in (held.wait, held.resume):
        with pytest.raises(ConflictError, match=r"data\.csv has changed"):
            call()
    assert "data.csv has changed" in str(Follower(held, 1, is_alone=False).follow())
