"""What an admin can set about the job manager."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    node_timeout_seconds: float = 30.0
    idle_seconds: float = 1800.0
    database_url: str = ""
    """Empty: SQLite, in the job manager's folder."""
    dashboard_port: int | None = None
    """None: four above the API's port if that is free, or else any."""
    notebook_port: int | None = None
    """None: six above the API's port if that is free, or else any."""
    notebook_url: str = ""
    """Where browsers reach that port, behind a proxy."""
    pause_idle_seconds: float = 3600.0
    """For shells and notebooks. 0: never."""
    webhook_url: str = ""
    keep_files_seconds: float = 0.0
    """0: for ever."""
    log_limit_bytes: int = 0
    """0: only its owner's storage limit applies."""
    jobs_per_user: int = 10_000
    storage_per_user_bytes: int = 1024**4
    calls_per_second: float = 100.0
