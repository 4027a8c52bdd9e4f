"""How one batch is made: in the chief, in one of the loader's own processes, or in a data worker."""

import functools
import hashlib
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from elastrain_runtime.core.link import Array, Header
from elastrain_runtime.data import opened_files
from elastrain_runtime.data.code import Copy
from elastrain_runtime.data.recipe import Make, Order
from elastrain_runtime.frameworks.torch import internals, modes, tensors
from elastrain_runtime.frameworks.torch.tensors import Layout, Tensor

LOADER = f"{__name__}:load"
_GLANCE_ITEMS = 512


class StaysWithTheChief(Exception):
    """The message says why, as a clause."""


class Source(NamedTuple):
    dataset: Any
    collate: Any
    is_batched: bool

    @classmethod
    def of(cls, loader: Any) -> "Source":
        return cls(loader.dataset, loader.collate_fn, loader.batch_sampler is not None)

    def batch(self, key: int, indexes: Any) -> Any:
        with modes.keyed(key):
            return internals.fetch(*self, indexes)


class CollateInAProcess(NamedTuple):
    """It tells the chief which files one of the loader's own processes has read."""

    collate: Any

    def __call__(self, rows: Any) -> tuple[Any, list[str]]:
        return self.collate(rows), opened_files.take()


def received(batch: Any, opened: list[str]) -> Any:
    """A batch that another process has made."""
    opened_files.add(opened)
    return batch


class Keyed(NamedTuple):
    """A loader's process unpickles a batch's indexes just before it makes the batch, and that seeds it."""

    key: int
    indexes: Any

    def __reduce__(self) -> Any:
        return _seeding, tuple(self)


def _seeding(key: int, indexes: Any) -> Any:
    modes.seed_all(key)
    return indexes


def digest_of(batch: Any, *, at_a_glance: bool = False) -> str:
    """A glance, at the ends of each tensor, is cheap enough for every step."""
    hasher = hashlib.blake2b(digest_size=8)
    for leaf in internals.flatten(batch)[0]:
        if isinstance(leaf, Mapping):  # a tokenizer's own kind of dictionary
            hasher.update(digest_of(list(leaf.values()), at_a_glance=at_a_glance).encode())
        elif isinstance(leaf, torch.Tensor) and tensors.is_plain(leaf):
            flat = tensors.flat(leaf)
            for each in (flat[:_GLANCE_ITEMS], flat[-_GLANCE_ITEMS:]) if at_a_glance else [flat]:
                hasher.update(repr(leaf.shape).encode() + tensors.array_of(each).tobytes())
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            hasher.update(leaf.flat[: _GLANCE_ITEMS if at_a_glance else None].tobytes())
        elif isinstance(leaf, int | float) or (isinstance(leaf, str) and "/" not in leaf):
            hasher.update(repr(leaf).encode(errors="replace"))  # a path is another in each worker
    return hasher.hexdigest()


def rule(thing: Any) -> Any:
    """For pickling a source. Its tensors stay outside the stream, as arrays do."""
    if not isinstance(thing, torch.Tensor):
        return NotImplemented
    if thing.requires_grad or thing.device.type != "cpu" or not tensors.is_plain(thing):
        raise StaysWithTheChief("its dataset refers to weights, or to a tensor on a GPU")
    array = tensors.array_of(thing)
    array.flags.writeable = False
    return _tensor_over, (
        array,
        Layout.of(thing),
    )


def _tensor_over(array: Array, layout: Layout) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        return layout.over(torch.from_numpy(array))


def load(settings: Header, parts: dict[str, Array]) -> Make:
    """What a data worker runs."""
    torch.set_num_threads(settings["threads"])
    return functools.partial(_make, Copy(settings, parts, rule))


def _make(copy: Copy, order: Order) -> list[Array]:
    batch = Source(*copy.root).batch(order.settings["key"], tensors.unpacked(order.element[0]))
    copy.require_unchanged(surely=order.settings["is_trial"])
    return [tensors.packed(batch), tensors.packed(opened_files.take())]
