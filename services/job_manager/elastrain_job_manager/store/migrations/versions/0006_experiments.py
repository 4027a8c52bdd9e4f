"""Rows of metrics, provenance, inputs, searches, idle time and removed nodes."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    for table, name, kind, default in [
        ("jobs", "reported", sa.JSON, "{}"),
        ("jobs", "reported_step", sa.BigInteger, "0"),
        ("jobs", "report_count", sa.BigInteger, "0"),
        ("jobs", "provenance", sa.JSON, "{}"),
        ("workers", "metric_lines", sa.BigInteger, "0"),
        ("workers", "device_type", sa.Text, ""),
        ("nodes", "drain_reason", sa.Text, ""),
        ("nodes", "libraries_digest", sa.Text, ""),
    ]:
        op.add_column(table, sa.Column(name, kind, nullable=False, server_default=default))
    op.add_column("nodes", sa.Column("removed", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_table(
        "metric_rows",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), nullable=False),
        sa.Column("run", sa.Integer, nullable=False),
        sa.Column("worker_id", sa.BigInteger, nullable=False),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("series", sa.BigInteger, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        sa.Index("ix_metric_rows_of_job", "job_id", "id"),
        sa.Index("ix_metric_rows_of_step", "job_id", "step"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "library_sets",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("versions", sa.JSON, nullable=False),
    )
    op.create_table(
        "job_tags",
        sa.Column("tag", sa.Text, primary_key=True),
        sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), primary_key=True),
    )
    op.create_table(
        "job_inputs",
        sa.Column("origin", sa.Text, primary_key=True),
        sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), primary_key=True),
    )
    op.create_table(
        "searches",
        sa.Column("sweep_id", sa.Text, primary_key=True),
        sa.Column("user", sa.Text, sa.ForeignKey("users.name"), nullable=False),
        sa.Column("spec", sa.LargeBinary, nullable=False),
        sa.Column("search", sa.LargeBinary, nullable=False),
        sa.Column("closed", sa.Boolean, nullable=False),
        sa.Column("finished", sa.Boolean, nullable=False),
    )
    op.create_table(
        "idle_spans",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("worker_id", _ID, sa.ForeignKey("workers.id"), nullable=False),
        sa.Column("began_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double, nullable=False),
        sa.Index("ix_idle_spans_of_worker", "worker_id"),
        sa.Index("ix_idle_spans_by_end", "ended_at"),
        sqlite_autoincrement=True,
    )
