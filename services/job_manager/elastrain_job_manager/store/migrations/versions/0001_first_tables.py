"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "users",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("admin", sa.Boolean, nullable=False),
        sa.Column("quota", sa.Integer),
        sa.Column("weight", sa.Double, nullable=False),
        sa.Column("token_hash", sa.Text, index=True),
        sa.Column("recent_devices", sa.Double, nullable=False),
        sa.Column("recent_at", sa.Double, nullable=False),
    )
    op.create_table(
        "nodes",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("instance_id", sa.Text, nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("cpus", sa.Integer, nullable=False),
        sa.Column("devices", sa.LargeBinary, nullable=False),
        sa.Column("online", sa.Boolean, nullable=False),
        sa.Column("cores", sa.Integer, nullable=False),
        sa.Column("draining", sa.Boolean, nullable=False),
    )
    op.create_table(
        "jobs",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("user", sa.Text, sa.ForeignKey("users.name"), nullable=False),
        sa.Column("request_id", sa.Text),
        sa.Column("spec", sa.LargeBinary, nullable=False),
        sa.Column("traceparent", sa.Text, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("state", sa.Text, nullable=False, index=True),
        sa.Column("next_state", sa.Text),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("exit_code", sa.Integer),
        sa.Column("error_output", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("started_at", sa.Double),
        sa.Column("ended_at", sa.Double),
        sa.Column("held_since", sa.Double),
        sa.Column("held_seconds", sa.Double, nullable=False),
        sa.Column("device_type", sa.Text, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("kills", sa.Integer, nullable=False),
        sa.Column("reached_fit", sa.Boolean, nullable=False),
        sa.Column("resumable", sa.Boolean, nullable=False),
        sa.Column("fit_returned", sa.Boolean, nullable=False),
        sa.Column("chief_address", sa.Text, nullable=False),
        sa.Column("fit_index", sa.Integer, nullable=False),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("last_step", sa.BigInteger, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        sa.Column("weights_sha256", sa.Text, nullable=False),
        sa.Column("worker_limit", sa.Integer),
        sa.Column("worker_limit_reason", sa.Text, nullable=False),
        sa.Column("resizes", sa.JSON, nullable=False),
        sa.Column("resizes_of_chief", sa.Integer, nullable=False),
        sa.Column("carried_digest", sa.Text, nullable=False),
        sa.Column("restart", sa.JSON),
        sa.Column("waiting_since", sa.Double),
        sa.Column("sized_at", sa.Double),
        sa.Column("queue_place", sa.Integer, nullable=False),
        sa.Column("speeds", sa.JSON, nullable=False),
        sa.Column("pace_window", sa.JSON),
        sa.UniqueConstraint("user", "request_id", name="uq_jobs_request"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "workers",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), nullable=False, index=True),
        sa.Column("node", sa.Text, sa.ForeignKey("nodes.name"), nullable=False),
        sa.Column("device_ids", sa.JSON, nullable=False),
        sa.Column("grant_bytes", sa.BigInteger, nullable=False),
        sa.Column("rank", sa.Integer, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("traceparent", sa.Text, nullable=False),
        sa.Column("pid", sa.Integer, nullable=False),
        sa.Column("peer", sa.JSON),
        sa.Column("files_digest", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.Index("ix_workers_present", "ended_at", "node"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "checkpoints",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), nullable=False, index=True),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("finished_fits", sa.Integer, nullable=False),
        sa.Column("manifest_digest", sa.Text, nullable=False),
        sa.Column("digests", sa.JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "events",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("type", sa.Integer, nullable=False),
        sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), index=True),
        sa.Column("message", sa.Text, nullable=False),
        sa.Column("traceparent", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("published", sa.Boolean, nullable=False, index=True),
        sqlite_autoincrement=True,
    )
