"""A trace's files: the jobs, and how fast each application runs in each shape."""

from dataclasses import dataclass
from pathlib import Path

from elastrain.base.errors import InvalidInputError
from elastrain.base.readers.text_file import read_text
from elastrain_gpu_expander.model.snapshot import Device, Node
from elastrain_gpu_expander.model.throughput import Shape
from elastrain_kit.sheet import Row, Sheet, column_key, parse_sheet

DEVICE_TYPE = "GPU"
_MOST_BYTES = 64 * 2**20
_MOST_SECONDS = 1e8  # three years; a trace is replayed round by round
_WORKLOAD_COLUMNS = ("name", "time", "application", "num_replicas", "batch_size")
_PROFILE_COLUMNS = ("application", "batch_size", "total_steps", "gpus", "nodes", "step_seconds")


@dataclass(frozen=True)
class Profile:
    total_steps: float
    step_seconds: dict[Shape, float]


@dataclass(frozen=True)
class TraceJob:
    name: str
    submit_seconds: float
    rigid_size: int
    """What a scheduler that cannot resize has to give it."""
    profile: Profile
    user: str = ""
    place: str = ""
    """Its file and line."""


Profiles = dict[tuple[str, int], Profile]
"""By application, in lower case, and batch size."""


def uniform_nodes(count: int, gpus: int, device_type: str = DEVICE_TYPE) -> list[Node]:
    names = [f"{device_type}-{n}" for n in range(count)]
    return [
        Node(name, gpus, tuple(Device(f"{name}/{n}", device_type) for n in range(gpus))) for name in names
    ]


def read_profiles(path: Path) -> Profiles:
    table = _Table(path / "step_times.csv" if path.is_dir() else path, _PROFILE_COLUMNS)
    profiles: Profiles = {}
    for row in table.sheet.rows:
        key = table.text(row, "application").casefold(), table.count(row, "batch_size")
        steps, seconds = table.positive(row, "total_steps"), table.positive(row, "step_seconds")
        shape = Shape(DEVICE_TYPE, table.count(row, "gpus"), table.count(row, "nodes"))
        profile = profiles.setdefault(key, Profile(steps, {}))
        if shape.nodes > shape.workers:
            raise table.error(row, "nodes", f"is more than the {shape.workers} GPUs. Are the two swapped?")
        if steps != profile.total_steps:
            raise table.error(
                row, "total_steps", f"differs from {profile.total_steps:g} above. Make them equal."
            )
        if steps * seconds > _MOST_SECONDS:
            raise table.error(row, "step_seconds", "makes the job take years. Give the seconds of one step.")
        if profile.step_seconds.setdefault(shape, seconds) != seconds:
            raise table.error(
                row, "step_seconds", "differs from an earlier row for these GPUs and nodes. Keep one."
            )
    return profiles


def read_workload(path: Path, profiles: Profiles) -> list[TraceJob]:
    table = _Table(path, _WORKLOAD_COLUMNS)
    jobs: dict[str, TraceJob] = {}
    for row in table.sheet.rows:
        name, application = table.text(row, "name"), table.text(row, "application").casefold()
        batch_size, seconds = table.count(row, "batch_size"), table.number(row, "time")
        if name in jobs:
            raise table.error(row, "name", f"is also on {jobs[name].place}. Give each job its own.")
        if (application, batch_size) not in profiles:
            batches = [str(batch) for known, batch in sorted(profiles) if known == application]
            choices = batches or sorted({known for known, _ in profiles})
            column = "batch_size" if batches else "application"
            raise table.error(row, column, f"has no profile. There are: {', '.join(choices[:20])}.")
        size, profile = table.count(row, "num_replicas"), profiles[application, batch_size]
        jobs[name] = TraceJob(name, seconds, size, profile, row.text("user"), row.place)
    return list(jobs.values())


class _Table:
    def __init__(self, path: Path, columns: tuple[str, ...]) -> None:
        self.sheet: Sheet = parse_sheet(read_text(path, _MOST_BYTES), str(path), columns)
        if not self.sheet.rows:
            raise InvalidInputError(f"{path} has no rows under its header. Add at least one.")
        numeric = [column_key(name) for name in columns if name not in ("name", "application")]
        self._decimal_mark = self.sheet.decimal_mark(numeric)

    def error(self, row: Row, column: str, problem: str) -> InvalidInputError:
        key = column_key(column)
        return self.sheet.error(row, key, f'"{row.text(key)[:80]}" {problem}')

    def text(self, row: Row, column: str) -> str:
        if not (text := row.text(column_key(column))):
            raise self.sheet.error(row, column_key(column), "the cell is empty. Fill it in.")
        return text

    def number(self, row: Row, column: str) -> float:
        self.text(row, column)
        return self.sheet.number(row, column_key(column), self._decimal_mark)

    def positive(self, row: Row, column: str) -> float:
        if not (number := self.number(row, column)):
            raise self.error(row, column, "must be above zero.")
        return number

    def count(self, row: Row, column: str) -> int:
        if (number := self.positive(row, column)) % 1:
            raise self.error(row, column, "must be a whole number.")
        return int(number)
