"""What it takes to tell a run's true outcome, and to lose nothing."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("runs", sa.Column("v1_cause", sa.Text()))
    op.add_column("attempts", sa.Column("trouble_since", sa.Double()))
