"""Whether an attempt has fallen back from its tier, and the nodes to which it is kept."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("attempts", sa.Column("seat", sa.Text()))
