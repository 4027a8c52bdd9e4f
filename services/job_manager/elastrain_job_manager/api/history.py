"""HistoryService."""

from elastrain_job_manager.store.database import Database


class HistoryApi:
    def __init__(self, database: Database) -> None:
        self._database = database
