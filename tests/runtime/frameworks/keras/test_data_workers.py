"""Data workers and added trainers as processes of a real cluster."""

import collections
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.cluster import succeeded, until
from tests.support.gate import GatedJob

pytestmark = pytest.mark.slow

FIRST_FIT, EPOCH, ROWS = 6, 100, 800


def start(cluster, notes, **keys):
    notes.mkdir()
    shutil.copy(Path(__file__).parent / "scripts/augmented.py", cluster.workdir)
    return GatedJob(cluster, "augmented.py", env={"NOTES": notes}, **keys)


def serving(job, count, without=None):
    def pids(status):
        return [each.pid for each in status.data_workers if each.pid != without]

    return pids(until(job, lambda status: len(pids(status)) == count))


def rows_by_pid(notes):
    return {int(file.name): list(map(int, file.read_text().split())) for file in notes.iterdir()}


def test_data_workers_that_come_and_go_more_trainers_and_a_new_chief_change_no_bit(cluster, tmp_path):
    alone = start(cluster, tmp_path / "alone", workers=1)
    alone.release()
    expected = succeeded(alone.job)

    gated = start(cluster, notes := tmp_path / "helped", workers=1, data_workers=2)
    gated.run_to(FIRST_FIT + 10)
    killed, frozen = serving(gated.job, 2)
    # They get orders only once they have loaded the pipeline, which takes no fixed number of steps.
    status = gated.creep_until(
        lambda _: all(len(rows_by_pid(notes).get(pid, [])) > 40 for pid in (killed, frozen))
    )
    assert status.step < FIRST_FIT + 55
    assert "a head (from_tensor_slices, shuffle) and a tail (map, batch)" in status.input_cut

    os.kill(killed, signal.SIGKILL)
    os.kill(frozen, signal.SIGSTOP)
    gated.run_to(FIRST_FIT + 60)
    os.kill(frozen, signal.SIGCONT)
    chief = gated.grow_to(2).workers[0].pid
    serving(gated.job, 2, without=killed)
    gated.run_to(FIRST_FIT + EPOCH + 20)

    os.kill(chief, signal.SIGTERM)
    gated.creep_until(lambda status: chief not in [worker.pid for worker in status.workers])
    new_chief = until(gated.job, lambda status: status.workers and status.workers[0].rank == 0).workers[0].pid
    by_survivor = len(rows_by_pid(notes)[frozen])
    gated.creep_until(lambda status: len(rows_by_pid(notes)[frozen]) > by_survivor)
    gated.release()
    ended = succeeded(gated.job)

    assert (ended.weights_sha256, ended.metrics) == (expected.weights_sha256, expected.metrics)
    assert "val_loss" in ended.metrics
    prepared = rows_by_pid(notes)
    assert len(prepared[new_chief]) < ROWS, "it prepared nothing of the steps before its own"
    times = collections.Counter(row for rows in prepared.values() for row in rows)
    assert min(times[row] for row in range(ROWS)) >= 2
    assert times.total() < 1.5 * 2 * ROWS
