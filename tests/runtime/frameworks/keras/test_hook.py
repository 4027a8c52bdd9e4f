import os
import subprocess
import sys
from pathlib import Path

from elastrain_runtime import hook

DRAWS = (
    "import random, numpy as np; print(random.random(), np.random.rand(), np.random.default_rng().random())"
)
POOL = """
import multiprocessing
import numpy as np

def draw():
    print(np.random.default_rng().random())

if __name__ == "__main__":
    for method in ("spawn", "spawn", "fork", "fork"):
        child = multiprocessing.get_context(method).Process(target=draw)
        child.start()
        child.join()
"""


def python(*arguments, seed=1, also_on_path=(), **variables):
    path = os.pathsep.join(map(str, [Path(hook.__file__).parent, *also_on_path]))
    env = os.environ | {"PYTHONPATH": path, "ELASTRAIN_SEED": str(seed)} | variables
    return subprocess.check_output([sys.executable, *arguments], env=env, text=True).split()


def test_the_global_generators_follow_the_jobs_seed():
    first, again, other = (python("-c", DRAWS, seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert not set(first) & set(other)


def test_a_script_that_a_job_starts_again_draws_other_numbers(tmp_path):
    first, second = (python("-c", DRAWS, ELASTRAIN_WORKER_DIR=str(tmp_path)) for _ in range(2))
    assert first == python("-c", DRAWS)
    assert not set(first) & set(second)


def test_the_processes_of_a_pool_draw_different_numbers(tmp_path):
    (tmp_path / "pool.py").write_text(POOL)
    assert len(set(python(tmp_path / "pool.py"))) == 4


def test_it_imports_nothing_heavy_and_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    program = "import sys; print(sorted({'numpy', 'tensorflow', 'elastrain'} & set(sys.modules)))"
    assert python("-c", program, also_on_path=[tmp_path]) == ["theirs", "[]"]
