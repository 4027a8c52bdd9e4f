"""`doctor --gpu`: real jobs on this machine's first card, in a cluster of their own."""

import importlib.util
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elastrain import Client, Job, JobStatus
from elastrain.base.units import format_size
from elastrain.cli.commands.doctor import Check
from elastrain.cli.output import say
from elastrain_cluster.checks import scripts
from elastrain_cluster.local.temporary import temporary_cluster
from elastrain_node_daemon.devices.discovery import find_gpus
from elastrain_runtime.core.collectives.offer import nccl_offer
from elastrain_runtime.gpu_check.checks import FRAMEWORKS, Checks, Framework
from elastrain_runtime.gpu_check.stand_in import Failure

_CAP_MIB = 512
_PATIENCE_SECONDS = 300


def try_devices(*, with_tensorflow: bool, on_slots: bool) -> list[Check]:
    cards = find_gpus("", os.getenv("CUDA_VISIBLE_DEVICES"))
    if not (cards.devices or on_slots):
        return [
            Check("discovery", "failed", " ".join(cards.remarks) or "NVML lists no card that may be used.")
        ]
    flags = ["--no-nats", "--pack", "--cpus=4", *(["--slots=1", "--slot-memory=4GiB"] if on_slots else [])]
    checks: list[Check] = []
    with temporary_cluster(flags) as cluster, cluster.client() as client:
        try:
            for check in _trials(client, with_tensorflow):
                say(f"{check.name}: {check.result}")
                checks.append(check)
        except TimeoutError as error:
            checks.append(Check("trial", "failed", str(error)))
    installed = [each for each in FRAMEWORKS if not each.missing()] if with_tensorflow else []
    return checks + [_one_against_two(each, not on_slots) for each in installed]


def _trials(client: Client, with_tensorflow: bool) -> Iterator[Check]:
    def submit(*words: str, **keys: Any) -> Job:
        return client.submit(
            ["python", *words], workdir=Path(scripts.__file__).parent, gpu_memory=f"{_CAP_MIB}MiB", **keys
        )

    devices = client.nodes()[0].devices
    found = [
        f"{d.type} ({format_size(d.memory_bytes) if d.memory_bytes else 'size unknown'})" for d in devices
    ]
    yield Check("discovery", "ok" if all(d.memory_bytes for d in devices) else "failed", ", ".join(found))

    with tempfile.TemporaryDirectory() as folder:
        neighbour = submit("hold_memory.py", "64", f"{folder}/done")
        neighbour.wait_until(lambda status: status.state != "queued", _PATIENCE_SECONDS)
        hog = submit("hold_memory.py", "2560", f"{folder}/never").wait(_PATIENCE_SECONDS)
        Path(folder, "done").touch()
        yield _judge_watchdog(hog, neighbour.wait(_PATIENCE_SECONDS))
    if not (with_tensorflow and importlib.util.find_spec("tensorflow")):
        return

    capped = submit("fill_memory.py", str(_CAP_MIB))
    yield _check(
        "cap", capped.wait(_PATIENCE_SECONDS), b"".join(capped.logs(tail=1)).decode(errors="replace")
    )


def _one_against_two(framework: Framework, has_a_gpu: bool) -> Check:
    """A cluster never gives a job two workers on one card, so a stand-in node runs these."""
    name = f"hash ({framework.name})"
    try:
        check = Check(
            name, "ok", Checks(nccl_offer("127.0.0.1", has_a_gpu, False), has_a_gpu).one_hash(framework)
        )
    except Failure as why:
        check = Check(name, "failed", str(why))
    say(f"{check.name}: {check.result}")
    return check


def _judge_watchdog(hog: JobStatus, neighbour: JobStatus) -> Check:
    if hog.state == "succeeded":
        hint = "In a container, NVML's pids match only in the host's pid namespace."
        return Check("watchdog", "failed", f"A job that passed its grant was not stopped. {hint}")
    if "stopped for using" not in hog.reason:
        return _check("watchdog", hog, "")
    return _check("watchdog", neighbour, f"{hog.reason.partition(' Try ')[0]} Its neighbour finished.")


def _check(name: str, job: JobStatus, success: str) -> Check:
    return (
        Check(name, "ok", success.strip()) if job.state == "succeeded" else Check(name, "failed", job.reason)
    )
