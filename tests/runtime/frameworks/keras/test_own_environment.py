import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.cluster import succeeded
from tests.support.gate import GatedJob

pytestmark = pytest.mark.slow


def python_without_elastrain(folder):
    """It has this environment's Keras, by links, which spares a second download of TensorFlow."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in each.name for name in ("elastrain", "cloudpickle")):
            (packages / each.name).symlink_to(each)
    return folder / "bin/python"


def test_a_keras_job_grows_and_keeps_its_bits_in_the_users_own_python(cluster, tmp_path):
    python = python_without_elastrain(tmp_path / "own")
    assert subprocess.run([python, "-I", "-c", "import elastrain_runtime"], capture_output=True).returncode

    gated = GatedJob(cluster, workers=1, python=python)
    gated.run_to(2)
    gated.grow_to(2)
    gated.release()

    assert succeeded(gated.job).resizes[0].to_workers == 2
    assert "The weights are equal." in cluster.cli("verify", gated.job.id).stderr
