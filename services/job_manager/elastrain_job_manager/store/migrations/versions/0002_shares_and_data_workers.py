"""Shared devices, data workers, sweeps, pinned jobs, and tokens and files that expire."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from elastrain.v1.job_pb2 import JobSpec

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    added: dict[str, list[sa.Column[Any]]] = {
        "users": [sa.Column("expires_at", sa.Double)],
        "nodes": [
            sa.Column("memory_bytes", sa.BigInteger, nullable=False, server_default="0"),
            sa.Column("leased", sa.Boolean, nullable=False, server_default=sa.false()),
        ],
        "jobs": [
            sa.Column("pinned_node", sa.Text, nullable=False, server_default=""),
            sa.Column("display_name", sa.Text, nullable=False, server_default=""),
            sa.Column("files_can_expire", sa.Boolean, nullable=False, server_default=sa.false()),
            sa.Column("sweep_id", sa.Text, nullable=False, server_default=""),
            sa.Column("memory_key", sa.Text, nullable=False, server_default=""),
            sa.Column("peak_bytes", sa.BigInteger, nullable=False, server_default="0"),
            sa.Column("ran_out_at_bytes", sa.BigInteger, nullable=False, server_default="0"),
            sa.Column("idle_since", sa.Double),
            sa.Column("input", sa.JSON),
            sa.Column("no_data_workers_reason", sa.Text, nullable=False, server_default=""),
            sa.Column("files_expired", sa.Boolean, nullable=False, server_default=sa.false()),
        ],
        "workers": [
            sa.Column("cap_bytes", sa.BigInteger, nullable=False, server_default="0"),
            sa.Column("shared", sa.Boolean, nullable=False, server_default=sa.false()),
            sa.Column("share", sa.Double, nullable=False, server_default="1"),
            sa.Column("successor", sa.JSON),
            sa.Column("outputs_asked", sa.Integer, nullable=False, server_default="0"),
            sa.Column("outputs_stored", sa.Integer, nullable=False, server_default="0"),
        ],
    }
    for table, columns in added.items():
        for column in columns:
            op.add_column(table, column)
    op.create_index("ix_jobs_sweep_id", "jobs", ["sweep_id"])
    op.create_index("ix_jobs_memory_key", "jobs", ["memory_key"])
    op.create_index("ix_jobs_of_user", "jobs", ["user", "state"])
    op.create_index("ix_jobs_expiry", "jobs", ["files_expired", "ended_at"])
    op.create_index("ix_jobs_held_since", "jobs", ["held_since"])
    _copy_out_of_specs()


def _copy_out_of_specs() -> None:
    jobs = sa.table("jobs", *map(sa.column, ["id", "spec", "display_name"]))
    run = op.get_bind().execute
    for job_id, stored in run(sa.select(jobs.c.id, jobs.c.spec)).all():
        spec = JobSpec.FromString(stored)
        values = {"display_name": spec.display_name}
        run(jobs.update().where(jobs.c.id == job_id).values(values))
