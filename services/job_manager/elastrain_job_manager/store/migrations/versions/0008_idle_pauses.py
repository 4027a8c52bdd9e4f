"""When an idle shell or notebook will be paused."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("idle_pause_at", sa.Double))
