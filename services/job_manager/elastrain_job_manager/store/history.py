"""Metrics over time: their tables and queries."""

from elastrain_job_manager.records import JobRecord
from elastrain_job_manager.store.transaction import Transaction


def record_point(tx: Transaction, job: JobRecord) -> None:
    """Called after each report of the job's chief."""
