"""What a running daemon has found out about its machine, for `up` and `doctor` to show."""

import json
from pathlib import Path
from typing import NamedTuple

from elastrain.base.home import write_private

_FILE = "report.json"


class Report(NamedTuple):
    node: str
    method: str
    """How it keeps users apart."""
    warnings: list[str]


def write_report(node_folder: Path, report: Report) -> None:
    write_private(node_folder / _FILE, json.dumps(report._asdict()), durable=False)


def read_report(node_folder: Path) -> Report | None:
    try:
        return Report(**json.loads((node_folder / _FILE).read_bytes()))
    except FileNotFoundError:
        return None
