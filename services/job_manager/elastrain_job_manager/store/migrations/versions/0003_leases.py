"""Leased VMs."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "applied_plans",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("user", sa.Text, sa.ForeignKey("users.name"), nullable=False),
        sa.Column("request_id", sa.Text),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("running", sa.Boolean, nullable=False, index=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
        sa.Column("offers", sa.LargeBinary, nullable=False),
        sa.UniqueConstraint("user", "request_id", name="uq_applied_plans_request"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "leased_nodes",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("plan_id", _ID, sa.ForeignKey("applied_plans.id"), nullable=False, index=True),
    )
