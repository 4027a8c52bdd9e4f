"""PyTorch jobs on CPU slots, beside the plain script, DDP and torchrun's restart. Use two idle cores.

python benchmarks/torch_steps.py [hand lightning trainer resize loader] [--steps 20]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.bench import WORKLOAD, Commits, await_size, cluster, wait_for
from benchmarks.resize import measure
from benchmarks.steps import ONE_THREAD, WARM_UP_STEPS, Contender, median_steps, report
from elastrain import Client, Job

PARTS = ("hand", "lightning", "trainer", "resize", "loader")


def until(condition: Callable[[], object], process: psutil.Popen) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit("A training process has ended.")
        time.sleep(0.05)


def start(
    loop: str, commits: Commits, workers: int, cleanup: contextlib.ExitStack, **env: str
) -> psutil.Popen:
    """By torchrun, or as a plain script with 0 workers. It returns once it trains."""
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={workers}",
    ]
    command = [
        sys.executable,
        *(torchrun if workers else []),
        WORKLOAD / "torch_train.py",
        loop,
        commits.path,
    ]
    env = {**os.environ, **ONE_THREAD, "MICRO_BATCHES": "4", "GLOO_SOCKET_IFNAME": "lo", **env}
    folder, wanted = (
        cleanup.enter_context(tempfile.TemporaryDirectory()),
        len(commits.times()) + WARM_UP_STEPS,
    )
    process = psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    cleanup.callback(kill, process)
    until(lambda: len(commits.times()) >= wanted, process)
    return process


def kill(process: psutil.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*process.children(), process]:
            each.kill()


def held(commits: Commits, processes: list[psutil.Process]) -> Contender:
    for process in processes:
        process.suspend()
    return Contender(commits, processes, 0)


def submit(
    client: Client,
    loop: str,
    commits: Commits,
    cleanup: contextlib.ExitStack,
    env: dict[str, str],
    **keys: Any,
) -> Job:
    command, env = (
        ["python", "torch_train.py", loop, str(commits.path)],
        env | {"ELASTRAIN_SILENCE_SECONDS": "3600"},
    )
    job = client.submit(command, workdir=WORKLOAD, checkpoint_interval="1h", env=env, **keys)
    cleanup.callback(job.cancel)
    return job


def steps_of(client: Client, loop: str, steps: int, cleanup: contextlib.ExitStack) -> None:
    contenders = []
    for workers in (0,) if loop == "hand" else (0, 2):
        process = start(loop, commits := Commits(), workers, cleanup)
        contenders.append(held(commits, [process, *process.children()]))
    for workers in (1, 2):
        job = submit(client, loop, commits := Commits(), cleanup, {}, workers=workers, logical_workers=4)
        await_size(job, workers)
        commits.await_more(job, WARM_UP_STEPS)
        contenders.append(held(commits, [psutil.Process(each.pid) for each in job.status().workers]))
        for each in contenders[-1].processes:
            cleanup.callback(each.resume)
    plain, *ddp, one, two = median_steps(contenders, steps)
    report("one worker / plain script", one, plain)
    report("one worker / two workers", one, two)
    for each in ddp:
        report("two workers / DDP on two", two, each)


def resizes(client: Client, cleanup: contextlib.ExitStack) -> None:
    folder, commits = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), Commits()
    process = start("trainer", commits, 1, cleanup, CHECKPOINTS=str(folder))
    began = time.time()
    (folder / "stop").touch()
    process.wait()
    (folder / "stop").unlink()
    kill(start("trainer", commits, 2, cleanup, CHECKPOINTS=str(folder)))
    restart = max(commits.gaps(began)) - commits.gaps()[-1]
    job = submit(client, "trainer", commits := Commits(), cleanup, {}, workers=1, logical_workers=4)
    pauses = [measure(job, commits, lambda n=n: job.resize(n), n)[0] for n in (2, 1) * 3]
    report("torchrun's restart / growth", restart, statistics.median(pauses[0::2]))
    report("torchrun's restart / shrink", restart, statistics.median(pauses[1::2]))


def slow_reads(client: Client, cleanup: contextlib.ExitStack) -> None:
    """A sleep stands for the read. The job finds the number of data workers by itself."""

    def mean_step(read_seconds: float, data_workers: str, settling_seconds: float) -> float:
        env = {"READ_SECONDS": str(read_seconds), "ROWS": "32"}
        job = submit(client, "hand", commits := Commits(), cleanup, env, data_workers=data_workers)
        commits.await_more(job, WARM_UP_STEPS)
        settled = time.time() + settling_seconds
        wait_for(job, lambda: time.time() > settled + 8)
        print(f"  with reads of {read_seconds} s it has {len(job.status().data_workers)} data workers")
        job.cancel()
        return statistics.mean(commits.gaps(settled))

    in_memory = mean_step(0, "0", 0)
    report("from memory / slow, alone", in_memory, mean_step(0.25, "0", 0))
    report("from memory / slow, helped", in_memory, mean_step(0.25, "0..12", 45))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    with cluster(3, "--cpus=16") as client:
        for part in args.parts:
            print(part)
            with contextlib.ExitStack() as cleanup:
                if part == "resize":
                    resizes(client, cleanup)
                elif part == "loader":
                    slow_reads(client, cleanup)
                else:
                    steps_of(client, part, args.steps, cleanup)


if __name__ == "__main__":
    main()
