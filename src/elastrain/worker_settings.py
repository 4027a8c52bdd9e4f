"""What a node daemon tells the training runtime: a private file, so that no secret is in the environment."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

from elastrain.home import write_private

_FILE = "settings.json"


@dataclass(frozen=True)
class WorkerSettings:
    job_manager: str
    token: str
    group_secret: str
    job_id: str
    worker_id: int
    is_chief: bool
    host: str
    logical_workers: int
    exact: bool
    checkpoint_seconds: float
    traceparent: str
    is_data_worker: bool = False
    max_data_workers: int = 0
    tls: bool = False
    """Whether the job's own gRPC servers use TLS, as the cluster does."""

    def save(self, folder: Path) -> None:
        write_private(folder / _FILE, json.dumps(asdict(self)), durable=False)

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = json.loads((folder / _FILE).read_bytes())
        return cls(**{field.name: saved[field.name] for field in fields(cls) if field.name in saved})
