"""A checkpoint's content: one entry for each call to `fit` so far. docs/formats.md describes it."""

import json
import random
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

import elastrain
from elastrain.errors import ElastrainError
from elastrain.files.listing import Source, digest_of
from elastrain.files.transfer import Blobs
from elastrain.training import plain_values
from elastrain.training.checkpoint_files import CheckpointFiles
from elastrain.training.fit_loop import FitLoop, Position
from elastrain.training.preparation import Prepared, mismatch
from elastrain.training.variables import pack

FORMAT = 2


@dataclass
class Entry:
    release: str
    finished: bool
    seed: int
    position: dict[str, int]
    fingerprint: dict[str, str]
    layout: list[Any]
    variables: str
    """The digest of their bytes, end to end."""
    callbacks: list[dict[str, Any]]
    values: Any
    """The last step's logs, and the state of Python's and NumPy's generators."""
    reads: list[list[Any]]
    """What was read from inputs that can only be read in order."""
    last_batch: str
    """The digest of the last of those batches."""
    files: list[dict[str, Any]]
    arrays: list[str]
    """The digests that `callbacks` and `values` name."""
    cut_inputs: dict[str, str] | None = None
    """The digest of each input that is cut. None in a call that began under format 1, which cut nothing."""

    def digests(self) -> set[str]:
        return {self.variables, *self.arrays, *(file["digest"] for file in self.files if file["digest"])}


@dataclass
class Draft:
    """An entry whose slow half, packing and hashing the variables, is left for another thread."""

    entry: Entry
    snapshot: list[Any]
    sources: dict[str, Source] = field(default_factory=dict)

    def finish(self) -> None:
        content = pack(self.snapshot).tobytes()
        self.snapshot = []
        self.entry.variables = digest_of(content)
        self.sources[self.entry.variables] = content


def write_manifest(entries: list[Entry]) -> bytes:
    return json.dumps({"format": FORMAT, "fits": [asdict(entry) for entry in entries]}).encode()


def read_manifest(content: bytes) -> list[Entry]:
    manifest = json.loads(content)
    if manifest["format"] > FORMAT:
        raise ElastrainError(
            f"The job's checkpoint has format {manifest['format']}, but this node's Elastrain reads up to "
            f"{FORMAT}. Upgrade the node."
        )
    return [Entry(**entry) for entry in manifest["fits"]]


def capture(
    prepared: Prepared, loop: FitLoop, seed: int, files: CheckpointFiles, root: str, finished: bool
) -> Draft:
    arrays: dict[str, Source] = {}

    def keep(content: bytes) -> str:
        arrays[digest := digest_of(content)] = content
        return digest

    def encode(value: Any) -> Any:
        return plain_values.encode(value, keep, root)

    try:
        logs, validation_logs = encode(loop.logs), encode(loop.validation_logs)
    except plain_values.NotPlain:
        logs = validation_logs = encode({})
    with prepared.inputs.holding_generators():
        values = {
            "logs": logs,
            "validation_logs": validation_logs,
            "python_random": encode(random.getstate()),
            "numpy_random": encode(np.random.get_state()),
        }
    callbacks = loop.callback_state.capture(encode)
    file_entries, copies = files.capture()
    entry = Entry(
        release=elastrain.__version__,
        finished=finished,
        seed=seed,
        position=asdict(loop.position),
        fingerprint=prepared.fingerprint,
        layout=prepared.saved.layout,
        variables="",
        callbacks=callbacks,
        values=values,
        reads=list(prepared.inputs.reads.entries),
        last_batch=prepared.inputs.reads.digest_of_last_batch(),
        files=file_entries,
        arrays=sorted(arrays),
        cut_inputs=prepared.inputs.digests,
    )
    return Draft(entry, prepared.saved.snapshot(), {**arrays, **copies})


def what_differs(entry: Entry, prepared: Prepared, may_differ_in: tuple[str, ...] = ()) -> str:
    """Empty if this call is the one that the entry was made in."""
    present = {name: mark for name, mark in prepared.fingerprint.items() if name not in may_differ_in}
    if entry.release != elastrain.__version__:
        present.pop("step", None)  # its graph holds our own operations too, which another release may change
    return mismatch(present, entry.fingerprint) or ("model" if entry.layout != prepared.saved.layout else "")


def has_other_batches(entry: Entry, prepared: Prepared) -> bool:
    """Once the entry's reads have been repeated."""
    saved, present = entry.cut_inputs or {}, prepared.inputs.digests or {}
    if not prepared.exact:
        return saved.keys() != present.keys()
    return saved != present or prepared.inputs.reads.digest_of_last_batch() != entry.last_batch


def restore(entry: Entry, prepared: Prepared, loop: FitLoop, blobs: Blobs, root: str) -> None:
    """Everything but the files."""

    def decode(encoded: Any, present: Any = None) -> Any:
        return plain_values.decode(encoded, blobs.read, root, present)

    prepared.saved.unpack(np.frombuffer(blobs.read(entry.variables), np.uint8), prepared.saved.everything)
    loop.callback_state.restore(entry.callbacks, decode)
    loop.position = Position(**entry.position)
    loop.logs = decode(entry.values["logs"])
    if "validation_logs" in entry.values:  # format 1 has none
        loop.validation_logs = decode(entry.values["validation_logs"])
    random.setstate(decode(entry.values["python_random"]))
    np.random.set_state(decode(entry.values["numpy_random"]))
