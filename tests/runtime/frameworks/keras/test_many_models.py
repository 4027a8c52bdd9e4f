"""Many kinds of model and input in one script, so that they share the cost of starting workers."""

import os
import shutil
import signal

import pytest

from tests.support.cluster import succeeded, until
from tests.support.gate import GatedJob
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

NAMES = [
    "masked_embeddings_with_adam_and_clipping",
    "large_and_small_layers",
    "class_weights_and_auc",
    "several_inputs_outputs_and_regularizers",
    "mixed_precision",
    "own_train_step_with_a_tracker",
    "averaged_weights_swapped_in_for_validation",
    "early_stopping_and_plateau",
    "dataset_that_shares_its_shuffle_with_validation",
    "dataset_of_unknown_length",
    "padded_batches_of_text",
    "py_dataset_that_augments",
    "generator",
]


def fits_of(gated, folder):
    """A line for each fit: its last step, its digest and its history."""
    gated.release()
    succeeded(gated.job)
    gated.job.download_outputs(folder)
    return (folder / "fits.txt").read_text().splitlines()


@pytest.mark.timeout(900)
def test_growth_and_a_replaced_chief_change_no_bit_and_no_history(cluster, tmp_path):
    undisturbed = fits_of(GatedJob(cluster, "many_fits.py", *NAMES, workers=1), tmp_path / "one")
    ends = [int(line.split()[0]) for line in undisturbed]

    gated = GatedJob(cluster, "many_fits.py", *NAMES, workers=2, checkpoint_interval="1s")
    for start in [0, *ends[:-1]]:
        gated.run_to(start + 1)
        chief = gated.grow_to(2).workers[0].pid
    gated.run_to(ends[-1] - 2)  # in the last epoch, with the input under way
    os.kill(chief, signal.SIGTERM)
    gated.creep_until(lambda status: chief not in [worker.pid for worker in status.workers])
    until(gated.job, lambda status: status.workers and status.workers[0].rank == 0)

    assert fits_of(gated, tmp_path / "two") == undisturbed


@pytest.mark.parametrize("example", ["text_transformer", "tabular"])
def test_an_example_learns_without_falling_back(cluster, example):
    shutil.copy(ROOT / "examples" / example / "train.py", cluster.workdir)

    result = cluster.cli(
        "run", "--logical-workers", "4", "--seed", "1", "--", "python", "train.py", "--epochs", "4"
    )

    assert float(result.stdout.split("Test accuracy:")[1].split()[0]) > 0.7
    assert "elastrain:" not in result.stdout
