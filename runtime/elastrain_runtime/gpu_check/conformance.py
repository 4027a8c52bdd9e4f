"""What every collective must do, tried between real processes on one framework's arrays.

    python -m elastrain_runtime.gpu_check.conformance VECTORS [NCCL_LIBRARY [DRIVER_LIBRARY]]

It exits with 0, or with the cause.
"""

import contextlib
import functools
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from elastrain_runtime.core.collectives.choice import Collectives, NcclOffer
from elastrain_runtime.core.collectives.cuda import Cuda
from elastrain_runtime.core.coordinator import Coordinator
from elastrain_runtime.core.errors import Drift, LinkLost
from elastrain_runtime.core.link import Array
from elastrain_runtime.core.member import Member
from elastrain_runtime.core.rendezvous import Credentials, Rendezvous
from elastrain_runtime.core.replica import Recipe, Result, Total, Work
from elastrain_runtime.core.tree_sum import Tree
from elastrain_runtime.core.vectors import HostVectors, Spec, Vector, Vectors

SUMS: list[Spec] = [(1, "float32"), (7, "float64"), (1001, "float16"), (2**19 + 3, "float32")]
_SILENCE_SECONDS = 60.0


class Nonconforming(Exception):
    pass


def vectors_named(name: str) -> Vectors:
    """As "torch:cuda", "tensorflow:GPU:0" or "numpy". Even host memory counts as a device's here."""
    framework, _, device = name.partition(":")
    vectors: Vectors = HostVectors()
    if framework == "torch":
        from elastrain_runtime.frameworks.torch.tensors import TorchVectors

        vectors = TorchVectors(device)
    elif framework == "tensorflow":
        from elastrain_runtime.frameworks.keras.tensors import DeviceVectors

        vectors = DeviceVectors(device)
    vectors.is_on_a_device = True
    return vectors


def part_of(seed: int) -> list[Array]:
    """Of such unlike sizes that any other order of addition rounds otherwise."""
    generator = np.random.default_rng(seed)
    return [
        (generator.normal(size=n) * 4.0 ** generator.integers(-3, 3, n)).astype(dtype) for n, dtype in SUMS
    ]


def pairwise_sum(parts: Sequence[list[Array]]) -> list[Array]:
    """For a power of two."""
    if len(parts) == 1:
        return parts[0]
    halves = pairwise_sum(parts[: len(parts) // 2]), pairwise_sum(parts[len(parts) // 2 :])
    return [left + right for left, right in zip(*halves, strict=True)]


class Summing:
    """Its variables are the latest total."""

    variable_count = len(SUMS)

    def __init__(self, vectors: Vectors) -> None:
        self.vectors = vectors
        self._state: list[Array] = [np.zeros(0, np.uint8)] * len(SUMS)

    def read(self, index: int) -> Array:
        return self._state[index]

    def write(self, index: int, value: Array) -> None:
        self._state[index] = value.view(np.uint8).copy()

    def update(self, index: int, value: Vector) -> None:
        self.write(index, self.vectors.to_host([value])[0])

    def compute(self, inputs: Sequence[Any]) -> Result:
        given = inputs if isinstance(inputs[0], np.ndarray) else self.vectors.to_host(inputs)
        seed = int(given[0].view(np.int64)[0])
        if seed < 0 and "CHIEF_ADDRESS" in os.environ:
            os._exit(1)
        return Result(list(map(self.vectors.from_host, part_of(abs(seed)), SUMS)), [])

    def commit(self, total: Total, inputs: Sequence[Array]) -> None:
        for index, vector in enumerate(total.sums):
            self.update(index, vector)

    def learn_to_measure(self, recipe: Recipe) -> None:
        raise NotImplementedError

    def measure(self, inputs: Sequence[Array]) -> list[Array]:
        raise NotImplementedError


class _Chief:
    def __init__(self, replica: Summing, collectives: Collectives, network: Rendezvous) -> None:
        self._replica, self.is_nccl, self._steps = replica, bool(collectives.offer.library), 0
        self.coordinator = coordinator = Coordinator(_SILENCE_SECONDS, True, lambda: None, collectives)
        self.address = network.listen(
            lambda hello, link: coordinator.admit(hello["id"], hello["address"], link)
        )
        coordinator.begin(replica, Recipe({}, []), 8)

    def step(self, parts: int = 4, all_commit: bool = True, dying_part: int = -1) -> None:
        replica, vectors, self._steps = self._replica, self._replica.vectors, self._steps + 1
        seeds = [self._steps * 100 + part for part in range(parts)]
        inputs = [
            [vectors.from_host(np.array([-n if part == dying_part else n]), (1, "int64"))]
            for part, n in enumerate(seeds)
        ]
        work = Work(Tree(parts, parts), SUMS, inputs, all_commit=all_commit)
        self.coordinator.step(work)
        for index, expected in enumerate(pairwise_sum(list(map(part_of, seeds)))):
            if replica.read(index).tobytes() != expected.tobytes():
                raise Nonconforming(
                    f"{parts} parts of {SUMS[index]} on {self._workers} workers give other bits"
                )
        if not all_commit:
            state = {
                n: (vectors.from_host(replica.read(n).view(spec[1]), spec), spec)
                for n, spec in enumerate(SUMS)
            }
            self.coordinator.step(work._replace(updates=state))  # the same total, so all then hold it
        self.coordinator.compare_replicas()

    def settle_at(self, workers: int) -> None:
        self._until(lambda: self._workers == workers, f"{workers} workers did not form a group")
        if self.is_nccl and workers > 1:
            self._until(lambda: self.coordinator.collective.is_nccl, "NCCL was not taken into use")

    @property
    def _workers(self) -> int:
        return len(self.coordinator.members) + 1

    def _until(self, condition: Callable[[], bool], otherwise: str) -> None:
        deadline = time.monotonic() + _SILENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise Nonconforming(otherwise)
            self.step()


def _lead(chief: _Chief, add_member: Callable[[], object]) -> None:
    for workers in (2, 3):
        add_member()
        chief.settle_at(workers)
        for parts, all_commit in (1, True), (2, True), (8, True), (4, False), (2, False):
            chief.step(parts, all_commit)
        if (
            chief.coordinator.resizes[-1].to_workers != workers
            or chief.is_nccl != chief.coordinator.collective.is_nccl
        ):
            raise Nonconforming("a step failed, and was made again")
    began = time.monotonic()
    chief.step(dying_part=3)
    if time.monotonic() - began > _SILENCE_SECONDS / 2:
        raise Nonconforming("a dead peer was waited for")
    chief.settle_at(1)  # the second member was given that part next
    add_member()
    chief.settle_at(2)
    chief.step()


def main(name: str, nccl: str = "", *driver: str) -> None:
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # NCCL refuses two ranks on one card of one host
    secret = os.environ.setdefault("GROUP_SECRET", secrets.token_hex())
    replica, network = (
        Summing(vectors_named(name)),
        Rendezvous("127.0.0.1", Credentials(secret, "", ""), _SILENCE_SECONDS),
    )
    collectives = Collectives(
        NcclOffer(nccl, "this trial is of the sockets"), lambda library: Cuda(library, *driver)
    )
    if address := os.getenv("CHIEF_ADDRESS"):
        member = Member(os.getpid(), network, lambda recipe: replica, _SILENCE_SECONDS, collectives)
        with contextlib.suppress(LinkLost):
            member.serve(network.dial(address, {"id": os.getpid(), "address": member.address}))
        return
    chief = _Chief(replica, collectives, network)
    with contextlib.ExitStack() as members:
        start = functools.partial(
            subprocess.Popen,
            [sys.executable, *sys.orig_argv[1:]],
            env=os.environ | {"CHIEF_ADDRESS": chief.address},
        )
        try:
            _lead(chief, lambda: members.callback(start().kill))
        except (Nonconforming, Drift) as why:
            sys.exit(str(why))
        finally:
            collectives.abort()


if __name__ == "__main__":
    main(*sys.argv[1:])
