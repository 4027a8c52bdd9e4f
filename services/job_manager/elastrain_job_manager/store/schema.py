"""The tables as they are now. Every change needs a migration; a test compares the two."""

import sqlalchemy as sa

metadata = sa.MetaData()

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")  # SQLite counts up only a plain INTEGER

users = sa.Table(
    "users",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("admin", sa.Boolean, nullable=False),
    sa.Column("quota", sa.Integer),
    sa.Column("weight", sa.Double, nullable=False),
    sa.Column("token_hash", sa.Text, index=True),
    sa.Column("recent_devices", sa.Double, nullable=False),
    sa.Column("recent_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double),
    sa.Column("budget_hours", sa.Double),
    sa.Column("budget_period", sa.Text, nullable=False, server_default=""),
    sa.Column("used_hours", sa.Double, nullable=False, server_default="0"),
    sa.Column("budget_renews_at", sa.Double, nullable=False, server_default="0"),
)

nodes = sa.Table(
    "nodes",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("instance_id", sa.Text, nullable=False),
    sa.Column("host", sa.Text, nullable=False),
    sa.Column("cpus", sa.Integer, nullable=False),
    sa.Column("devices", sa.LargeBinary, nullable=False),  # a Node message with only its devices
    sa.Column("online", sa.Boolean, nullable=False),
    sa.Column("cores", sa.Integer, nullable=False),
    sa.Column("draining", sa.Boolean, nullable=False),
    sa.Column("memory_bytes", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("leased", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("admins_only", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("drain_reason", sa.Text, nullable=False, server_default=""),
    sa.Column("removed", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("libraries_digest", sa.Text, nullable=False, server_default=""),
    sa.Column("container_engine", sa.Text, nullable=False, server_default=""),
    sa.Column("mounts", sa.JSON, nullable=False, server_default="[]"),
    sa.Column("has_cgroups", sa.Boolean, nullable=False, server_default=sa.false()),
)

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("user", sa.Text, sa.ForeignKey("users.name"), nullable=False),
    sa.Column("request_id", sa.Text),
    sa.Column("spec", sa.LargeBinary, nullable=False),  # a JobSpec message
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
    sa.Column("pinned_node", sa.Text, nullable=False, server_default=""),
    sa.Column("display_name", sa.Text, nullable=False, server_default=""),
    sa.Column("has_run", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("sweep_id", sa.Text, nullable=False, server_default=""),
    sa.Column("memory_key", sa.Text, nullable=False, server_default=""),
    sa.Column("peak_bytes", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("ran_out_at_bytes", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("idle_since", sa.Double),
    sa.Column("idle_pause_at", sa.Double),
    sa.Column("input", sa.JSON),
    sa.Column("no_data_workers_reason", sa.Text, nullable=False, server_default=""),
    sa.Column("files_expired", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("files_removal", sa.Text, nullable=False, server_default=""),
    sa.Column("kept_seconds", sa.Double),
    sa.Column("counted_seconds", sa.Double, nullable=False, server_default="0"),
    sa.Column("run", sa.Integer, nullable=False, server_default="1"),
    sa.Column("generation", sa.Integer, nullable=False, server_default="0"),
    sa.Column("unfinished_workers", sa.Integer, nullable=False, server_default="0"),
    sa.Column("awaited", sa.JSON, nullable=False, server_default="[]"),
    sa.Column("stop_cause", sa.Text, nullable=False, server_default=""),
    sa.Column("hold_reason", sa.Text, nullable=False, server_default=""),
    sa.Column("pause_requested_by", sa.Text, nullable=False, server_default=""),
    sa.Column("checkpoint_error", sa.Text, nullable=False, server_default=""),
    sa.Column("failed_checkpoints", sa.Integer, nullable=False, server_default="0"),
    sa.Column("is_outside_fit", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("inexact_resume_reason", sa.Text, nullable=False, server_default=""),
    sa.Column("inexact_generation", sa.Integer),
    sa.Column("inexact_since_step", sa.BigInteger),
    sa.Column("frozen_as", sa.Text, nullable=False, server_default=""),
    sa.Column("frozen_at", sa.Double),
    sa.Column("freeze_requests", sa.Integer, nullable=False, server_default="0"),
    sa.Column("freeze_refusal", sa.Text, nullable=False, server_default=""),
    sa.Column("freeze_refused_at", sa.Double, nullable=False, server_default="0"),
    sa.Column("expected_start", sa.Double),
    sa.Column("unknown_start", sa.Text, nullable=False, server_default=""),
    sa.Column("unlike_types", sa.JSON, nullable=False, server_default="[]"),
    sa.Column("reported", sa.JSON, nullable=False, server_default="{}"),
    sa.Column("reported_step", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("report_count", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("provenance", sa.JSON, nullable=False, server_default="{}"),
    sa.Index("ix_jobs_held_since", "held_since"),
    sa.Index("ix_jobs_sweep_id", "sweep_id"),
    sa.Index("ix_jobs_memory_key", "memory_key"),
    sa.Index("ix_jobs_of_user", "user", "state"),
    sa.Index("ix_jobs_expiry", "files_expired", "ended_at"),
    sa.UniqueConstraint("user", "request_id", name="uq_jobs_request"),
    sqlite_autoincrement=True,
)

workers = sa.Table(
    "workers",
    metadata,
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
    sa.Column("cap_bytes", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("shared", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("share", sa.Double, nullable=False, server_default="1"),
    sa.Column("successor", sa.JSON),
    sa.Column("outputs_asked", sa.Integer, nullable=False, server_default="0"),
    sa.Column("outputs_stored", sa.Integer, nullable=False, server_default="0"),
    sa.Column("run", sa.Integer, nullable=False, server_default="1"),
    sa.Column("generation", sa.Integer, nullable=False, server_default="0"),
    sa.Column("is_awaited", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("late_files_digest", sa.Text, nullable=False, server_default=""),
    sa.Column("can_freeze", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("frozen_bytes", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("frozen_spans", sa.JSON, nullable=False, server_default="[]"),
    sa.Column("metric_lines", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("pull_progress", sa.Text, nullable=False, server_default=""),
    sa.Column("device_type", sa.Text, nullable=False, server_default=""),
    sa.Index("ix_workers_present", "ended_at", "node"),
    sa.Index("ix_workers_awaited", "is_awaited", "node"),
    sqlite_autoincrement=True,
)

checkpoints = sa.Table(
    "checkpoints",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), nullable=False, index=True),
    sa.Column("step", sa.BigInteger, nullable=False),
    sa.Column("finished_fits", sa.Integer, nullable=False),
    sa.Column("manifest_digest", sa.Text, nullable=False),
    sa.Column("digests", sa.JSON, nullable=False),
    sa.Column("run", sa.Integer, nullable=False, server_default="1"),
    # Set for the files that a node has stored of a running worker, whose manifest is a WorkerFiles message.
    sa.Column("worker_id", _ID),
    sqlite_autoincrement=True,
)

events = sa.Table(
    "events",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("type", sa.Integer, nullable=False),
    sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), index=True),
    sa.Column("message", sa.Text, nullable=False),
    sa.Column("traceparent", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("published", sa.Boolean, nullable=False, index=True),
    sa.Column("owners_detail", sa.Text, nullable=False, server_default=""),
    sqlite_autoincrement=True,
)

metric_rows = sa.Table(
    "metric_rows",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), nullable=False),
    sa.Column("run", sa.Integer, nullable=False),
    sa.Column("worker_id", sa.BigInteger, nullable=False),
    sa.Column("step", sa.BigInteger, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("series", sa.BigInteger, nullable=False),  # equal for rows with the same names
    sa.Column("metrics", sa.JSON, nullable=False),  # values as text, since JSON has no NaN
    sa.Index("ix_metric_rows_of_job", "job_id", "id"),
    sa.Index("ix_metric_rows_of_step", "job_id", "step"),
    sqlite_autoincrement=True,
)

# Thousands of jobs have the same libraries, so each set is stored once.
library_sets = sa.Table(
    "library_sets",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("versions", sa.JSON, nullable=False),
)

# This and the next are copies from jobs' specs, to search by.
job_tags = sa.Table(
    "job_tags",
    metadata,
    sa.Column("tag", sa.Text, primary_key=True),
    sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), primary_key=True),
)

job_inputs = sa.Table(
    "job_inputs",
    metadata,
    sa.Column("origin", sa.Text, primary_key=True),  # a job's or a sweep's id
    sa.Column("job_id", _ID, sa.ForeignKey("jobs.id"), primary_key=True),
)

searches = sa.Table(
    "searches",
    metadata,
    sa.Column("sweep_id", sa.Text, primary_key=True),
    sa.Column("user", sa.Text, sa.ForeignKey("users.name"), nullable=False),
    sa.Column("spec", sa.LargeBinary, nullable=False),  # the JobSpec message that trials are made from
    sa.Column("search", sa.LargeBinary, nullable=False),  # a Search message
    sa.Column("closed", sa.Boolean, nullable=False),
    sa.Column("finished", sa.Boolean, nullable=False),  # it has no trial left to judge either
)

idle_spans = sa.Table(
    "idle_spans",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("worker_id", _ID, sa.ForeignKey("workers.id"), nullable=False),
    sa.Column("began_at", sa.Double, nullable=False),
    sa.Column("ended_at", sa.Double, nullable=False),
    sa.Index("ix_idle_spans_of_worker", "worker_id"),
    sa.Index("ix_idle_spans_by_end", "ended_at"),
    sqlite_autoincrement=True,
)
