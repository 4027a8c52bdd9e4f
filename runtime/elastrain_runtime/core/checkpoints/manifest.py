"""A checkpoint's table of contents: an entry for each training call so far. See docs/reference/formats.md."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FORMAT = 3

Outcome = Literal["unfinished", "finished", "repeated"]
"""A resume goes on with the call, passes over it, or makes it again: it raised, or was not elastic."""


class NewerFormat(Exception):
    """The message is a clause."""


@dataclass
class Entry:
    outcome: Outcome
    has_raised: bool = False
    release: str = ""
    seed: int = 0
    position: dict[str, int] = field(default_factory=dict)
    setting: dict[str, str] = field(default_factory=dict)
    """The libraries and the device, by name."""
    variables: str = ""
    """The digest of their bytes, end to end."""
    layout: list[Any] = field(default_factory=list)
    """The role, type and shape of each."""
    weights: list[int] = field(default_factory=list)
    """Which of them the model's weights are, in the framework's order."""
    weight_names: list[str] = field(default_factory=list)
    """In a framework that names them."""
    traces: list[dict[str, Any]] = field(default_factory=list)
    python_state: str = ""
    inputs: dict[str, Any] = field(default_factory=dict)
    files: list[dict[str, Any]] = field(default_factory=list)
    root: str = ""
    """The worker's folder."""
    texts: dict[str, str] = field(default_factory=dict)
    """What the script's objects held as the call began, which shows a folder that it names anew."""
    blobs: list[str] = field(default_factory=list)
    """The other digests that it names."""
    not_kept: str = ""
    """Why a resume would not be exact, as a clause."""
    is_accepted: bool = False
    """An inexact resume has passed over it, so later ones do not ask again."""
    can_train_on: bool = True
    """Whether a branch may enter the call again, for more epochs."""
    old: dict[str, Any] = field(default_factory=dict)
    """The entry as it was, if it is of format 1 or 2."""

    def digests(self) -> set[str]:
        files = (file["digest"] for file in self.files)
        return {self.variables, self.python_state, *self.blobs, *files} - {""}


def encoded(entries: list[Entry]) -> bytes:
    return json.dumps({"format": FORMAT, "fits": [asdict(entry) for entry in entries]}).encode()


def decoded(content: bytes) -> list[Entry]:
    manifest = json.loads(content)
    if (number := manifest["format"]) > FORMAT:
        raise NewerFormat(f"its checkpoint has format {number}, and this Elastrain reads up to {FORMAT}")
    return [Entry(**fit) if number == FORMAT else _migrated(fit, number) for fit in manifest["fits"]]


def _migrated(fit: dict[str, Any], number: int) -> Entry:
    versions = zip(
        ("TensorFlow", "Keras", "NumPy"), fit["fingerprint"]["library versions"].split(), strict=False
    )
    return Entry(
        outcome="finished" if fit["finished"] else "unfinished",
        release=fit["release"],
        seed=fit["seed"],
        position=fit["position"],
        setting=dict(versions) | {"the device": fit["fingerprint"]["instruction set"]},
        variables=fit["variables"],
        layout=[["", *each] for each in fit["layout"]],
        files=fit["files"],
        blobs=fit["arrays"],
        old=fit | {"format": number},
    )
