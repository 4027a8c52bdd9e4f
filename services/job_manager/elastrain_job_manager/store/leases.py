"""Leased VMs: their tables and queries."""

from elastrain_job_manager.store.transaction import Transaction


def is_leased(tx: Transaction, node: str) -> bool:
    """Asked when a node registers."""
    return False
