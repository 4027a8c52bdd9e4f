"""What a node offers in containers, mounts and limits, and how far a worker's pull has come."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for table, name, kind, default in [
        ("nodes", "container_engine", sa.Text, ""),
        ("nodes", "mounts", sa.JSON, "[]"),
        ("workers", "pull_progress", sa.Text, ""),
    ]:
        op.add_column(table, sa.Column(name, kind, nullable=False, server_default=default))
    op.add_column("nodes", sa.Column("has_cgroups", sa.Boolean, nullable=False, server_default=sa.false()))
