"""Runs, holds, results that come late, and times that no change of the clock affects."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _text(name: str) -> sa.Column[str]:
    return sa.Column(name, sa.Text, nullable=False, server_default="")


def _count(name: str, default: int = 0) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, nullable=False, server_default=str(default))


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def upgrade() -> None:
    added: dict[str, list[sa.Column]] = {  # type: ignore[type-arg]
        "jobs": [
            *map(_text, ("stop_cause", "hold_reason", "pause_requested_by", "checkpoint_error")),
            *map(_text, ("inexact_resume_reason", "files_removal")),
            *map(_count, ("generation", "unfinished_workers", "failed_checkpoints")),
            _count("run", 1),
            _flag("is_outside_fit"),
            sa.Column("inexact_generation", sa.Integer),
            sa.Column("inexact_since_step", sa.BigInteger),
            sa.Column("counted_seconds", sa.Double, nullable=False, server_default="0"),
            sa.Column("kept_seconds", sa.Double),
            sa.Column("awaited", sa.JSON, nullable=False, server_default="[]"),
        ],
        "workers": [_count("run", 1), _count("generation"), _flag("is_awaited"), _text("late_files_digest")],
        "checkpoints": [_count("run", 1), sa.Column("worker_id", _ID)],
        "events": [_text("owners_detail")],
        "nodes": [_flag("admins_only")],
    }
    for table, columns in added.items():
        for column in columns:
            op.add_column(table, column)
    op.create_index("ix_workers_awaited", "workers", ["is_awaited", "node"])

    # SQLite before 3.35 cannot drop a column, so a flag that is not needed becomes one that is.
    op.execute("ALTER TABLE jobs RENAME COLUMN files_can_expire TO has_run")
    op.execute("UPDATE jobs SET has_run = (started_at IS NOT NULL), counted_seconds = held_seconds")
    op.execute(
        "UPDATE jobs SET stop_cause = 'out_of_time' "
        "WHERE state = 'failed' AND reason LIKE 'It ran past its time limit%'"
    )
    op.execute(
        "UPDATE jobs SET stop_cause = 'interrupted' "
        "WHERE has_run AND ((state = 'queued' AND next_state IS NULL) OR next_state = 'queued')"
    )
