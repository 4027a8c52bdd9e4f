"""Searches and reruns of a real Keras script keep its bits."""

import shutil
from pathlib import Path

import pytest

from tests.support.cluster import log_of, succeeded, until


@pytest.mark.slow
def test_a_survivor_grows_onto_a_stopped_trials_device_and_a_branch_of_it_ends_like_one_long_run(machine):
    machine.up("--slots", "2", "--slot-memory", "2GiB", "--no-nats")
    shutil.copy(Path(__file__).parent / "scripts/trial.py", machine.workdir)
    search = machine.admin.submit_search(
        {"lr": "log:1e-3..1e-2"},
        ["python", "trial.py"],
        trials=2,
        stop_early="error",
        min_reports=1,
        workers="1..2",
        env={"SIGNALS": machine.folder, "EPOCHS": 2},
        workdir=machine.workdir,
    )
    survivor, loser = machine.admin.job(1), machine.admin.job(2)
    until(survivor, lambda status: "loss" in status.metrics)
    its_device = until(loser, lambda status: status.workers).workers[0].device

    (machine.folder / "report").touch()
    grown = until(survivor, lambda status: len(status.workers) == 2 and status.resizes)
    (machine.folder / "hurry").touch()
    first = succeeded(survivor)

    assert (loser.status().stopped_early, grown.workers[1].device) == (True, its_device)
    assert search.ranking().best.id == survivor.id
    assert survivor.history()[-1]["val_loss"] == first.metrics["val_loss"]
    assert survivor.check_rerun(workers=1) == []

    branch = survivor.rerun(from_checkpoint=True, workers=1, env={"EPOCHS": 3})
    alone = survivor.rerun(workers=1, env={"EPOCHS": 3})

    # They are equal only if the survivor's two epochs, on two workers, were those of one worker.
    assert succeeded(branch).weights_sha256 == succeeded(alone).weights_sha256 != first.weights_sha256
    assert "resuming at step 400." in log_of(branch)
