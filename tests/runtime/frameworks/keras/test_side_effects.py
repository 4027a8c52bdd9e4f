"""Only the chief runs the script, and no stop costs a file that it has written."""

import numpy as np
import pytest

from tests.support.cluster import log_of, succeeded, until
from tests.support.gate import GatedJob

pytestmark = pytest.mark.slow


def test_a_script_runs_once_keeps_its_worker_through_five_fits_and_then_gives_it_back(cluster, tmp_path):
    (tmp_path / "idle").touch()
    gated = GatedJob(cluster, "side_effects.py", str(tmp_path), workers=1)
    gated.run_to(3)
    pids = [worker.pid for worker in gated.grow_to(2).workers]
    assert [worker.pid for worker in gated.run_to(19).workers] == pids
    assert len(gated.job.status().resizes) == 1
    gated.release()

    until(gated.job, lambda status: status.step == 20 and len(status.workers + status.standby_workers) == 1)
    (tmp_path / "idle").unlink()

    succeeded(gated.job)
    assert (tmp_path / "starts.txt").read_text() == "start\n"
    assert len(list((tmp_path / "out").iterdir())) == 20
    cluster.cli("outputs", gated.job.id, tmp_path / "files")
    cluster.cli("outputs", gated.job.id, tmp_path / "weights", "--checkpoint")
    with np.load(tmp_path / "weights/weights.npz") as saved, np.load(tmp_path / "files/final.npz") as final:
        assert [each.tolist() for each in saved.values()] == [each.tolist() for each in final.values()]


def test_a_resume_brings_back_what_the_script_deletes_and_a_cancel_calls_its_handler(cluster, tmp_path):
    gated = GatedJob(cluster, "side_effects.py", str(tmp_path), workers=1)
    gated.run_to(7)
    gated.job.pause(wait=False)
    paused_at = gated.creep_until(lambda status: status.state == "paused").step
    written = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    with (tmp_path / "everyones.txt").open("a") as file:
        file.write("another job's\n")

    gated.job.resume()
    gated.run_to(paused_at + 1)

    assert len(written) >= 6
    assert written.items() <= {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}.items()
    assert "another job's" in (tmp_path / "everyones.txt").read_text()
    assert "the handler ran" not in log_of(gated.job)
    gated.job.cancel(wait=False)
    gated.creep_until(lambda status: status.ended)
    assert "the handler ran after step" in log_of(gated.job)
