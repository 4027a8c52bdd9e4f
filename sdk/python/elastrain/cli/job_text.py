"""How a job's parts read in a table."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elastrain import JobStatus

_VALUE_CHARACTERS = 60


def state_of(job: "JobStatus") -> str:
    if job.frozen_workers:
        return f"{job.state}, frozen"
    return "stopped early" if job.stopped_early else job.state


def short(value: str) -> str:
    """Every row of a table is as wide as its widest."""
    half = _VALUE_CHARACTERS // 2
    return (
        value if len(value) <= _VALUE_CHARACTERS else f"{value[:half]}\N{HORIZONTAL ELLIPSIS}{value[-half:]}"
    )
