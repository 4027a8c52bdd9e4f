"""What the ways of reading an input have in common."""

from dataclasses import dataclass, field
from typing import Any

from elastrain_runtime.data.data_files import DataFiles
from elastrain_runtime.data.generators import Generators
from elastrain_runtime.data.makers import Makers
from elastrain_runtime.data.replay import ReplayLog
from elastrain_runtime.data.scaling import Meter
from elastrain_runtime.frameworks.keras.inputs.batches import Batch, Layout, Place

Snapshot = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    """What the inputs of one call to `fit` share."""

    seed: int
    exact: bool
    script_is_seeded: bool
    makers: Makers
    generators: Generators
    log: ReplayLog
    meter: Meter = field(default_factory=Meter)


class Reader:
    """A `Batches` that can be brought back to where a checkpoint left it."""

    layout: Layout
    count: int | None
    sentence = ""
    """How it is read, for `status`."""
    can_use_data_workers = False
    runs_python = False
    """Whether the script's code runs while it is read."""

    def __init__(self, name: str, setting: Setting) -> None:
        self.name, self.setting = name, setting
        self.files = DataFiles()
        """Those that it names."""
        self.marks: dict[str, Any] = {}
        """What a resumed job must find the same, each under the words that name it."""

    def batch(self, place: Place) -> Batch | None:
        raise NotImplementedError

    def begin_epoch(self) -> None:
        pass

    def end_epoch(self, epoch: int) -> None:
        pass

    def repeat(self, action: str, place: Place) -> None:
        """Does again what it has put in the log."""
        if action == "read":
            self.batch(place)
        elif action == "begin":
            self.begin_epoch()
        else:
            self.end_epoch(place.epoch)

    def snapshot(self) -> Snapshot:
        """Its state, beside the log."""
        return {}

    def restore(self, snapshot: Snapshot) -> None:
        """Before the log is repeated."""

    def proof(self) -> str:
        """A digest that a resumed job must arrive at, once all of the script's state is back."""
        return ""

    def close(self) -> None:
        pass
