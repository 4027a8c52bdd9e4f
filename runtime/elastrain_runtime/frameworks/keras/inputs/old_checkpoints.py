"""Turns what checkpoints of formats 1 and 2 hold about inputs into a snapshot."""

import hashlib
from typing import Any

import numpy as np

from elastrain_runtime.data.recipe import digest_of
from elastrain_runtime.data.replay import APART, Entry
from elastrain_runtime.frameworks.keras.inputs import internals
from elastrain_runtime.frameworks.keras.inputs.ahead import Ahead
from elastrain_runtime.frameworks.keras.inputs.arrays import Arrays
from elastrain_runtime.frameworks.keras.inputs.batches import Input, Place, leaves_of
from elastrain_runtime.frameworks.keras.inputs.effects import steps_of
from elastrain_runtime.frameworks.keras.inputs.pipeline import Pipeline
from elastrain_runtime.frameworks.keras.inputs.reader import Reader, Snapshot
from elastrain_runtime.frameworks.keras.inputs.streamed import Streamed


def migrated(entry: Any, fresh: Snapshot, readers: dict[str, Reader], given: dict[str, Input]) -> Snapshot:
    """`fresh` is the snapshot of the inputs as they have just been opened."""
    position, cut = entry["position"], entry.get("cut_inputs") or {}
    last_read = next((each for each in reversed(entry["reads"]) if each[1] == "read"), [""])
    log = [each for each in entry["reads"] if isinstance(readers.get(each[0]), Streamed)]
    for name, reader in readers.items():
        saved = fresh["inputs"][name]
        saved |= {"proof": "", "rounds": position["round"] + bool(position["index"])}
        if isinstance(reader, Arrays):
            is_exact = _fingerprint_of(reader, given[name]) in entry["fingerprint"]["data"]
        elif isinstance(reader, Streamed):
            is_exact = name not in cut and not reader.is_keyed
            saved["proof"] = entry["last_batch"] if last_read[0] == name and reader.setting.exact else ""
            log += _log_up_to(position, reader.count) if name in cut and name == "training" else []
        else:
            assert isinstance(reader, Ahead)
            if name in cut:
                is_exact = _is_cut_alike(reader, given[name], cut[name], saved)
            else:
                is_exact = _gives_what_was_read(reader, last_read, entry["last_batch"])
            if reader.source.has_epoch_hooks:  # they drew under a key, and not from the script's generators
                is_exact = False
                log += _log_up_to(position, None) if name == "training" else []
        if not is_exact:
            fresh["difference"] = f"the {name} input has changed, or is read otherwise than by release 0.2"
    return fresh | {"log": [APART, *log] if log else []}


def _fingerprint_of(reader: Arrays, given: Input) -> str:
    leaves = leaves_of(internals.checked_arrays(given.x, given.y, given.sample_weight, given.class_weight))
    arrays = [leaf if isinstance(leaf, np.ndarray) else leaf.numpy() for leaf in leaves]
    return f"{reader.size} {given.shuffle} {digest_of(arrays)}"


def _is_cut_alike(reader: Ahead, given: Input, digest: str, saved: Snapshot) -> bool:
    if isinstance(reader.source, Pipeline):
        stride = 1 if given.steps or reader.count is None else 2
        saved["shuffles"] = [[0, stride] for _ in saved["shuffles"]]
    elif given.shuffle and given.steps and given.steps < (reader.count or 0):
        return False  # its order went by the round, where Keras's goes by the epoch
    marks = [reader.marks[what] for what in ("number of batches", "data", "first batch")]
    return hashlib.sha256(repr(marks).encode()).hexdigest() == digest


def _gives_what_was_read(reader: Ahead, last_read: Entry, digest: str) -> bool:
    """A pipeline was read as plain Keras reads it. Cut, it gives the same unless it draws or repeats."""
    source = reader.source
    if not isinstance(source, Pipeline) or source.is_keyed:
        return False
    if reader.count and any(step.kind == "repeat" for step in steps_of(source.last)):
        return False
    if last_read[0] != reader.name:
        return True
    _, _, round_number, first, count = last_read
    for index in (first + count - 1, first + count - 2):  # the last read may have found the end
        if order := source.order(reader.setting.seed, Place(0, 0, round_number, max(index, 0))):
            return digest_of(source.make(order) if source.lanes else order.element) == digest
    return False


def _log_up_to(position: dict[str, int], count: int | None) -> list[Entry]:
    """As near as the position tells, for a resume that is not exact. With `count`, also the reads."""
    log: list[Entry] = []
    for epoch in range(position["epoch"]):
        log += [["training", "begin", 0, 0, 1], ["training", "end", 0, 0, 1]]
        log[-1:-1] = [["training", "read", epoch, 0, count]] if count and epoch < position["round"] else []
    log += [["training", "begin", 0, 0, 1]] if position["batch"] else []
    return log + ([["training", "read", position["round"], 0, position["index"]]] if count else [])
