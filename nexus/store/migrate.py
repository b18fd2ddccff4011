"""Bringing a database up to this release's schema."""

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from nexus.errors import SetupError
from nexus.store.database import Database, Transaction, describe_error
from nexus.store.schema import installation

_ADVISORY_LOCK = int.from_bytes(b"nexus")


def upgrade(database: Database) -> tuple[str | None, str | None]:
    """Return the revisions before and after. It is all or nothing, and safe to run twice at once."""
    config = Config()
    config.set_main_option("script_location", "nexus:migrations")
    scripts = ScriptDirectory.from_config(config)
    try:
        with database.writer.begin() as connection:
            _lock(connection)
            before = MigrationContext.configure(connection).get_current_revision()
            if before and before not in {script.revision for script in scripts.walk_revisions()}:
                raise SetupError(
                    f"{database.description} has schema {before}, from a newer release of Nexus."
                )
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except sa.exc.DBAPIError as error:
        raise SetupError(f"Cannot use the database {database.description}: {describe_error(error)}") from None
    return before, scripts.get_current_head()


def installation_id(tx: Transaction) -> str:
    """Made with the database. It marks the Jobs that belong to it."""
    return str(tx.execute(sa.select(installation.c.id)).scalar_one())


def _lock(connection: sa.Connection) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        return
    connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
    # A change that waits for a table's lock blocks every query behind it.
    connection.exec_driver_sql("SET LOCAL lock_timeout = '10s'")
