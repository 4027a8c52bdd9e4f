"""The chief's side of keeping every worker's copy of a module like the script's own.

The script may change anything between two calls. So before each, the chief looks, and sends what differs.
"""

import functools
import itertools
import pickle
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from elastrain_runtime.core.coordinator import Coordinator
from elastrain_runtime.core.host_memory import ALIGNMENT_BYTES
from elastrain_runtime.core.link import Array
from elastrain_runtime.core.replica import Recipe, Work
from elastrain_runtime.core.tree_sum import Tree
from elastrain_runtime.frameworks.torch import modes, tensors
from elastrain_runtime.frameworks.torch.copies import (
    Blueprint,
    NotSpread,
    copy_from,
    stays_on_the_chief,
)
from elastrain_runtime.frameworks.torch.courses import Course
from elastrain_runtime.frameworks.torch.replica import Answer, Pass, Replica, Request, WatchedCopy
from elastrain_runtime.frameworks.torch.tensors import Layout, Tensor
from elastrain_runtime.frameworks.torch.watch import Watch

_KEPT_VERSIONS = 4
"""Of one module, which a GAN freezes and thaws by turns."""


@dataclass(eq=False)
class _Variable:
    index: int
    content: Tensor
    mark: object = None
    """Of what the other workers hold."""


class Version:
    """A module as it was at some moment, less the values of its tensors."""

    def __init__(self, blueprint: Blueprint, replica: "ChiefReplica") -> None:
        self.blueprint = blueprint
        self.variables = [replica.variable_of(each) for each in blueprint.tensors]
        content = pickle.dumps((blueprint.content, [each.index for each in self.variables]))
        self.variable = replica.new_variable(torch.frombuffer(bytearray(content), dtype=torch.uint8))
        self.weights = [each for each in blueprint.tensors if each.requires_grad]
        self.layouts = list(map(Layout.of, self.weights))

    @functools.cached_property
    def copy(self) -> WatchedCopy:
        return WatchedCopy(copy_from(self.blueprint.content, lambda n, _: self.variables[n].content))


class Mirror:
    """Of one module. Raises NotSpread."""

    def __init__(self, module: Any, replica: "ChiefReplica") -> None:
        self._module, self._replica = module, replica
        self._versions: dict[Any, Version] = {}
        for parameter in module.parameters():  # as from a mapped file. Some kernels would round otherwise.
            if (
                tensors.is_plain(parameter)
                and parameter.data_ptr() % ALIGNMENT_BYTES
                and not parameter.storage_offset()
            ):
                parameter.data = parameter.data.clone()
        self.watch = Watch("self", module, stays_on_the_chief)
        self.version = self._present_version()

    def refresh(self) -> bool:
        """Whether there is a new version."""
        if not (self.watch.change() or self._host_tensors_have_changed()):
            return False
        if not self.watch.accept():
            self.watch = Watch("self", self._module, stays_on_the_chief)
        self.version = self._present_version()
        return True

    def _host_tensors_have_changed(self) -> bool:
        """Beside a GPU, an added worker has copies of them, and no views of its variables."""
        return self._host_marks != tensors.fingerprints(self._on_the_host)

    def _present_version(self) -> Version:
        blueprint, device = Blueprint(self._module), self._replica.device
        self._on_the_host = [each for each in blueprint.tensors if each.device.type != device]
        self._host_marks = tensors.fingerprints(self._on_the_host)
        if any(each.requires_grad or each.device.type != "cpu" for each in self._on_the_host):
            raise NotSpread("its weights are on several devices")
        if any(
            each.device.index or tensors.dense(each) is not each
            for each in blueprint.tensors
            if each.requires_grad
        ):
            raise NotSpread("its weights are on a second card, or are views of other tensors")
        key = (
            blueprint.content,
            *(id(each) for each in blueprint.tensors),
            *(each.data_ptr() for each in blueprint.tensors),
            *self._host_marks,
        )
        self._versions[key] = (
            self._versions.pop(key) if key in self._versions else Version(blueprint, self._replica)
        )
        if len(self._versions) > _KEPT_VERSIONS:
            del self._versions[next(iter(self._versions))]
        return self._versions[key]


@dataclass
class Outcome:
    sums: list[Tensor]
    answers: list[Answer]
    courses: list[Course]
    """Empty after a backward pass."""
    first: Pass | None
    """The forward pass of part 0, which is always the chief's."""

    def gradients(self, version: Version) -> list[Tensor | None]:
        used = map(any, zip(*(answer.flags for answer in self.answers), strict=True))
        return [
            lay.over(s) if is_used else None
            for lay, s, is_used in zip(version.layouts, self.sums, used, strict=True)
        ]


class ChiefReplica(Replica):
    def __init__(self, device: str, exact: bool, logical_workers: int) -> None:
        super().__init__(device)
        self._exact, self._logical_workers = exact, logical_workers
        self._variables: weakref.WeakValueDictionary[int, _Variable] = weakref.WeakValueDictionary()
        self._by_memory: weakref.WeakValueDictionary[Any, _Variable] = weakref.WeakValueDictionary()
        self._released: set[int] = set()
        self._coordinator: Coordinator | None = None
        self._running: Version | None = None
        self._first: Pass | None = None
        self.variable_count = 0

    def run(
        self, coordinator: Coordinator, version: Version, requests: Sequence[Request], kernels: str
    ) -> Outcome:
        if coordinator is not self._coordinator:
            fields = {"device": self.device, "setting": modes.setting(self.device) if self._exact else {}}
            coordinator.begin(self, Recipe(fields, [version.blueprint.content]), self._logical_workers)
            self._coordinator = coordinator
        edited, updates = self._news(version, has_members=bool(coordinator.members))
        kind = requests[0].kind
        sums = (
            []
            if kind == "forward"
            else [(each.numel(), tensors.name_of(each.dtype)) for each in version.weights]
        )
        tree, inputs = Tree(len(requests), len(requests)), [[each] for each in requests]
        work = Work(tree, sums, inputs, all_commit=False, updates=updates, kernels=f"{kind} {kernels}")
        self._running = version
        try:
            total = coordinator.step(work, edited)
            answers = [tensors.unpacked(rows[0]) for rows in total.rows]
            courses = [tensors.unpacked(course) for rows in total.rows for course in rows[1:]]
            return Outcome(total.sums, answers, courses, self._first)
        finally:
            self._running = self._first = None

    def forget_the_coordinator(self) -> None:
        self._coordinator = None

    def _news(self, version: Version, has_members: bool) -> tuple[list[int], dict[int, Any]]:
        """A newcomer is sent everything anyway."""
        edited = [*self._released.copy(), *[version.variable.index] * (version.variable.mark is None)]
        self._released.difference_update(edited)
        version.variable.mark = "sent"
        variables = version.variables
        marks: Sequence[object] = (
            tensors.fingerprints([each.content for each in variables])
            if has_members
            else [None] * len(variables)
        )
        updates = {}
        for variable, mark in zip(variables, marks, strict=True):
            if mark != variable.mark and has_members:
                content = tensors.bytes_in(variable.content).to(self.device)
                updates[variable.index] = content, (len(content), "uint8")
            variable.mark = mark
        return edited, updates

    # Variables

    def variable_of(self, tensor: Tensor) -> _Variable:
        key = tensor.data_ptr(), tensor.stride(), Layout.of(tensor)
        if (variable := self._by_memory.get(key)) is None:
            variable = self._by_memory[key] = self.new_variable(tensor.detach())
        return variable

    def new_variable(self, content: Tensor) -> _Variable:
        index = next(each for each in itertools.count(self._lowest_free()) if each not in self._variables)
        variable = self._variables[index] = _Variable(index, content)
        self._released.discard(index)
        self.variable_count = max(self.variable_count, index + 1)
        weakref.finalize(variable, self._released.add, index).atexit = False
        return variable

    def _lowest_free(self) -> int:
        return 0 if len(self._variables) < self.variable_count else self.variable_count

    def read(self, index: int) -> Array:
        if (variable := self._variables.get(index)) is None:
            return np.zeros(0, np.uint8)
        if isinstance(variable.mark, tuple) and [variable.mark] != tensors.fingerprints([variable.content]):
            variable.mark = None  # the workers no longer all hold the same
        return tensors.array_of(variable.content)

    def write(self, index: int, value: Array) -> None:
        raise NotImplementedError("only the script writes the chief's variables")

    update = write

    # Parts

    def copy_of(self, index: int) -> WatchedCopy:
        assert self._running
        return self._running.copy

    def discard_copy(self, index: int) -> None:
        del vars(self._running)["copy"]

    def _look_at(self, forward: Pass, request: Request) -> None:
        if request.name[1] == 0 and request.kind != "backward":
            self._first = forward
