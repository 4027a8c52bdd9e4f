"""A job's step and start in a container, beside the same job as a plain process.

Both use one Python with PyTorch, which they mount. They take turns, and are held still in between. It needs
root and `make tools`.

    python benchmarks/containers.py [--steps 150]
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import SCRATCH, WORKLOAD, Commits
from benchmarks.steps import WARM_UP_STEPS, Contender
from elastrain import Client
from tests.support.container_lab import container_lab
from tests.support.tools import python_environment

IMAGE = "localhost/torch"
STEPS_IN_A_TURN = 10
STARTS = 10


def training(client: Client, **keys: object) -> Contender:
    commits = Commits()
    commits.path.chmod(0o666)
    command = ["python", "torch_train.py", "hand", str(commits.path)]
    env = {"ROWS": 64, "ELASTRAIN_SILENCE_SECONDS": 3600}
    job = client.submit(command, workdir=WORKLOAD, env=env, checkpoint_interval="1h", seed=1, **keys)
    commits.await_more(job, WARM_UP_STEPS)
    first = psutil.Process(job.status().workers[0].pid)
    processes = [first, *first.children(recursive=True)]
    for process in processes:
        process.suspend()
    return Contender(commits, processes, 0)


def seconds_to_output(client: Client, folder: Path, **keys: object) -> float:
    began = time.monotonic()
    job = client.submit(["echo"], workdir=folder, **keys)
    next(iter(job.logs(follow=True)))
    seconds = time.monotonic() - began
    job.wait()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    turns = parser.parse_args().steps // STEPS_IN_A_TURN
    python = python_environment("oldest-torch")
    python = python.parent.resolve() / python.name
    mounts = [str(python.parents[1]), f"{SCRATCH.name}:rw"]
    Path(SCRATCH.name).chmod(0o755)
    with container_lab() as lab:
        lab.podman.make_image_for(IMAGE, python)
        lab.up("--slots=2", "--grace=1s", *(f"--allow-mount={each}" for each in mounts))
        alice = lab.new_user()[0]
        starts = [
            [seconds_to_output(alice, lab.workdir, image=image) for image in (None, IMAGE)]
            for _ in range(STARTS)
        ]
        contenders = [training(alice, python=python, mounts=mounts, image=image) for image in (None, IMAGE)]
        steps: list[list[float]] = [[], []]
        for _ in range(turns):
            for gaps, contender in zip(steps, contenders, strict=True):
                gaps += contender.take_turn(STEPS_IN_A_TURN)
        lab.cancel_everything()
    for what, columns in [("A step", steps), ("Submit to its first output", zip(*starts, strict=True))]:
        plain, contained = (statistics.median(column) * 1000 for column in columns)
        print(
            f"{what}: {contained:.1f} ms in a container, {plain:.1f} ms plain. Ratio: {contained / plain:.3f}"
        )


if __name__ == "__main__":
    main()
