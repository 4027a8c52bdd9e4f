"""The examples, as jobs of a real cluster."""

import shutil
import subprocess
import sys

import pytest

from elastrain import ConflictError
from tests.support.cluster import log_of, succeeded, until
from tests.support.tools import ROOT, python_environment

pytestmark = pytest.mark.slow

WAITING = """
import os, runpy, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook

register_optimizer_step_post_hook(lambda *_: os.path.exists(os.environ["GO"]) or time.sleep(0.5))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def slowed(cluster, example, arguments, go, **keys):
    """It takes two steps a second until `go` exists."""
    shutil.copy(ROOT / "examples" / example / "train.py", cluster.workdir)
    (cluster.workdir / "waiting.py").write_text(WAITING)
    return cluster.submit(
        ["python", "waiting.py", "train.py", *arguments], env={"GO": go}, seed=1, logical_workers=2, **keys
    )


def test_lightning_grows_pauses_and_verifies_and_its_weights_can_be_fetched(cluster, tmp_path):
    job = slowed(cluster, "torch_lightning", ["--epochs=20"], tmp_path / "go", workers=2)
    until(job, lambda status: status.resizes and "loss" in status.metrics)
    job.pause()
    job.download_checkpoint(tmp_path / "saved")
    (tmp_path / "go").touch()
    job.resume()
    assert succeeded(job).metrics["val_accuracy"] > 0.8
    assert "resuming at step" in log_of(job)
    with pytest.raises(ConflictError, match="had finished"):
        job.rerun(from_checkpoint=True, env={"MORE": 1})
    assert "The weights are equal." in cluster.cli("verify", job.id).stderr
    load = "import sys, safetensors.torch as s; print(s.load_file(sys.argv[1])['net.5.weight'].shape)"
    shape = subprocess.check_output(
        [sys.executable, "-c", load, tmp_path / "saved/weights.safetensors"], text=True
    )
    assert shape == "torch.Size([10, 2048])\n"


def test_a_loop_by_hand_grows_in_the_users_own_python_and_is_frozen_by_a_pause(cluster, tmp_path):
    job = slowed(
        cluster,
        "torch_gpt",
        ["--steps=300", "--width=16", "--batch=4"],
        tmp_path / "go",
        workers=2,
        python=python_environment("oldest-torch"),
    )
    until(job, lambda status: status.resizes)
    assert len(job.pause().frozen_workers) == 1
    job.resume()
    until(job, lambda status: len(status.workers) == 2)
    (tmp_path / "go").touch()
    assert succeeded(job).run == 1
    assert "The weights are equal." in cluster.cli("verify", job.id).stderr


def test_a_python_that_is_not_there_is_named(cluster):
    job = cluster.submit("python -V", python="/no/such/env")
    assert job.wait().state == "failed"
    assert "/no/such/env/bin/python is not on this node" in log_of(job)


def test_active_is_the_environment_of_the_shell(cluster):
    said = cluster.cli(
        "run",
        "--python=active",
        "--command=python -V",
        env={"VIRTUAL_ENV": str(python_environment("3.13").parents[1])},
    ).stdout
    assert "Python 3.13" in said
    refused = cluster.cli(
        "run", "--python=active", "--", "true", env={"VIRTUAL_ENV": "", "CONDA_PREFIX": ""}, code=2
    )
    assert "has activated none" in refused.stderr
