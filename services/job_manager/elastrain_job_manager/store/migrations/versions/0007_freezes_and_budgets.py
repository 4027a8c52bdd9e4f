"""Frozen jobs, expected starts, budgets, and the types of device that an exact job cannot mix."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    added: dict[str, list[sa.Column]] = {  # type: ignore[type-arg]
        "users": [
            sa.Column("budget_hours", sa.Double),
            sa.Column("budget_period", sa.Text, nullable=False, server_default=""),
            sa.Column("used_hours", sa.Double, nullable=False, server_default="0"),
            sa.Column("budget_renews_at", sa.Double, nullable=False, server_default="0"),
        ],
        "jobs": [
            sa.Column("frozen_as", sa.Text, nullable=False, server_default=""),
            sa.Column("frozen_at", sa.Double),
            sa.Column("freeze_requests", sa.Integer, nullable=False, server_default="0"),
            sa.Column("freeze_refusal", sa.Text, nullable=False, server_default=""),
            sa.Column("freeze_refused_at", sa.Double, nullable=False, server_default="0"),
            sa.Column("expected_start", sa.Double),
            sa.Column("unknown_start", sa.Text, nullable=False, server_default=""),
            sa.Column("unlike_types", sa.JSON, nullable=False, server_default="[]"),
        ],
        "workers": [
            sa.Column("can_freeze", sa.Boolean, nullable=False, server_default=sa.false()),
            sa.Column("frozen_bytes", sa.BigInteger, nullable=False, server_default="0"),
            sa.Column("frozen_spans", sa.JSON, nullable=False, server_default="[]"),
        ],
    }
    for table, columns in added.items():
        for column in columns:
            op.add_column(table, column)
