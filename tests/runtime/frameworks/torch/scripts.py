"""Runs a PyTorch script in three ways: plainly, as a job, and as a job to which things happen."""

import os
import pickle
import subprocess
import sys
import textwrap

import numpy as np

from elastrain_runtime.gpu_check.stand_in import JobOptions, StandInJob

PRELUDE = """
import os, pickle, random, time
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

torch.manual_seed(0)
x, y = torch.randn(92, 6), torch.randint(3, (92,))
DROP = float(os.environ["DROP"])

def net(outputs=3):
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(DROP), nn.Linear(16, outputs))

def done(*models, **more):
    weights = [v.float().numpy() for model in models for v in model.state_dict().values()]
    with open("result.pickle", "wb") as file:
        pickle.dump((np.concatenate([each.ravel() for each in weights]), more), file)
"""

grow, kill, suspend = StandInJob.grow, StandInJob.kill, StandInJob.suspend


class Script:
    def __init__(self, folder, source, drop=0.0, python=sys.executable, **options):
        self.folder, self.path, self._runs = folder, folder / "train.py", 0
        self.env = {"DROP": str(drop), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        self.options = JobOptions(python=str(python), env=self.env, **options)
        self.path.write_text(PRELUDE + textwrap.dedent(source))

    def plain(self):
        (folder := self.folder / "plain").mkdir()
        subprocess.run([self.options.python, self.path], cwd=folder, env=os.environ | self.env, check=True)
        return pickle.loads((folder / "result.pickle").read_bytes())

    def job(self):
        self._runs += 1
        return StandInJob(self.folder / f"job-{self._runs}", [self.path], self.options)

    def run(self, actions=None):
        with self.job() as job:
            job.run(actions)
        job.weights, job.result = pickle.loads((job.work / "result.pickle").read_bytes())
        job.sizes = [each["to_workers"] for each in job.resizes]
        return job

    def keeps_its_bits(self, actions):
        calm, disturbed = self.run(), self.run(actions)
        assert np.array_equal(calm.weights, disturbed.weights), disturbed.log
        assert calm.result == disturbed.result
        assert calm.report["weights_sha256"] == disturbed.report["weights_sha256"] != ""
        assert disturbed.report["inexact_since_step"] is None
        return disturbed

    def is_like_plain(self, job, tolerance=2e-5):
        np.testing.assert_allclose(job.weights, self.plain()[0], atol=tolerance)
