"""Metrics over time."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "points",
        sa.Column(
            "job_id",
            sa.BigInteger().with_variant(sa.Integer, "sqlite"),
            sa.ForeignKey("jobs.id"),
            primary_key=True,
        ),
        sa.Column("step", sa.BigInteger, primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("gap_seconds", sa.Double, nullable=False),
        sa.Column("chief_id", sa.BigInteger, nullable=False),
        sa.Column("input_wait", sa.Double),
        sa.Column("metrics", sa.JSON, nullable=False),
    )
