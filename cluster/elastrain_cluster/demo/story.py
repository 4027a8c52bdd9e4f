"""Alice's job grows, Bob's makes it shrink, and it grows back. An undisturbed twin trains beside them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastrain import Client, ElastrainError, Job, JobStatus
from elastrain.base.job_status import NodeStatus, Resize

SLOTS = 4

_SCRIPT_FOLDER = Path(__file__).parent / "script"
_DIGITS_EPOCHS = {"alice": 210, "bob": 10}
_FASHION_EPOCHS = {"alice": 4, "bob": 1}


@dataclass(frozen=True)
class Scene:
    caption: str
    nodes: list[NodeStatus]
    jobs: list[JobStatus]


@dataclass(frozen=True)
class Result:
    accuracy: float
    elastic_sha256: str | None
    undisturbed_sha256: str | None
    resizes: list[Resize]
    steps: int
    seconds: float


def play(
    address: str, admin_token: str, script: str, arguments: Sequence[str], show: Callable[[Scene], None]
) -> Result:
    began = time.monotonic()
    epochs = _FASHION_EPOCHS if arguments else _DIGITS_EPOCHS
    with (
        Client(address, admin_token) as admin,
        Client(address, admin.add_user("alice")) as alice,
        Client(address, admin.add_user("bob")) as bob,
    ):

        def submit(client: Client, name: str, **keys: Any) -> Job:
            command = ["python", script, "--epochs", str(epochs[client.whoami().name]), *arguments]
            return client.submit(command, name=name, workdir=_SCRIPT_FOLDER, **keys)

        def watch(
            caption: str, job: Job, until: Callable[[JobStatus], bool] = lambda status: False
        ) -> JobStatus:
            while True:
                jobs = admin.jobs()[::-1]
                show(Scene(caption, admin.nodes(), jobs))
                for failed in (each for each in jobs if each.state == "failed"):
                    raise ElastrainError(
                        f"Job {failed.id} failed. {failed.reason}\n{failed.error_output or ''}"
                    )
                status = next(each for each in jobs if each.id == job.id)
                if status.ended or until(status):
                    return status
                time.sleep(0.25)

        elastic = submit(alice, "elastic", workers=f"1..{SLOTS}")
        twin = submit(
            alice, "undisturbed", workers=1, logical_workers=SLOTS, gpus=0, seed=elastic.status().seed
        )
        grown = watch(
            "Alice's job starts on one device, and grows onto the idle ones.", elastic, _is_full_size
        )
        watch("It trains on every device.", elastic, lambda status: status.step > grown.step + 20)
        watch(
            "Bob submits, and Alice's job shrinks to her share.", submit(bob, "newcomer", workers=SLOTS // 2)
        )
        watch("Bob's job has ended, and Alice's grows back.", elastic, _is_full_size)
        final = watch("It trains to the end.", elastic)
        undisturbed = watch("Its twin, which has had one worker all along, trains to the end.", twin)

        said = b"".join(elastic.logs()).decode()
        accuracy = float(said.rpartition("Test accuracy:")[2].split()[0])
    seconds = time.monotonic() - began
    return Result(
        accuracy, final.weights_sha256, undisturbed.weights_sha256, final.resizes, final.step, seconds
    )


def _is_full_size(status: JobStatus) -> bool:
    return len(status.workers) == SLOTS
