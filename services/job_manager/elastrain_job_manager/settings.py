"""What an admin can set about the job manager."""

from dataclasses import dataclass

from elastrain_job_manager.files.log_store import DEFAULT_LIMIT_BYTES


@dataclass(frozen=True)
class Settings:
    node_timeout_seconds: float = 30.0
    idle_seconds: float = 1800.0
    database_url: str = ""
    """Empty: SQLite, in the job manager's folder."""
    dashboard_port: int | None = None
    """None: four above the API's port if that is free, or else any."""
    webhook_url: str = ""
    keep_files_seconds: float = 90 * 86400.0
    """0: for ever."""
    log_limit_bytes: int = DEFAULT_LIMIT_BYTES
    jobs_per_user: int = 10_000
    storage_per_user_bytes: int = 1024**4
    calls_per_second: float = 100.0
