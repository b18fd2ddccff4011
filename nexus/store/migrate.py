"""Bringing a database up to this release's schema."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from nexus.errors import SetupError
from nexus.store.database import Database, Transaction, describe_error
from nexus.store.schema import installation

_ADVISORY_LOCK = int.from_bytes(b"nexus")


def upgrade(database: Database, revision: str = "head") -> tuple[str | None, str | None]:
    """Return the revisions before and after. It is all or nothing, and safe to run twice at once."""
    config = _alembic_config()
    with connected(database) as connection:
        lock(connection)
        before = _revision(database, connection)
        config.attributes["connection"] = connection
        command.upgrade(config, revision)
    return before, ScriptDirectory.from_config(config).get_current_head()


def revision_of(database: Database) -> str | None:
    with connected(database) as connection:
        return _revision(database, connection)


def require_current(database: Database) -> None:
    """For processes that share a database, where an upgrade has to be one deliberate step."""
    found = revision_of(database)
    needed = ScriptDirectory.from_config(_alembic_config()).get_current_head()
    if found != needed:
        state = f"has schema {found}" if found else "has no tables yet"
        raise SetupError(
            f"{database.description} {state}, and this release needs schema {needed}. "
            "Run `nexus migrate` with the same --database-url first."
        )


def installation_id(tx: Transaction) -> str:
    """Made with the database. It marks the Jobs that belong to it."""
    return str(tx.execute(sa.select(installation.c.id)).scalar_one())


def _alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", "nexus:migrations")
    return config


def _revision(database: Database, connection: sa.Connection) -> str | None:
    revision = MigrationContext.configure(connection).get_current_revision()
    known = {script.revision for script in ScriptDirectory.from_config(_alembic_config()).walk_revisions()}
    if revision and revision not in known:
        raise SetupError(f"{database.description} has schema {revision}, from a newer release of Nexus.")
    return revision


@contextmanager
def connected(database: Database) -> Iterator[sa.Connection]:
    try:
        with database.writer.begin() as connection:
            yield connection
    except sa.exc.DBAPIError as error:
        raise SetupError(f"Cannot use the database {database.description}: {describe_error(error)}") from None


def lift_time_limits(connection: sa.Connection) -> None:
    """For work on whole tables of PostgreSQL. The connection is then closed, not reused without limits."""
    driver: Any = connection.connection.driver_connection
    driver.answer_seconds = None
    connection.detach()
    connection.exec_driver_sql("SET statement_timeout = 0; SET idle_in_transaction_session_timeout = '60s'")


def lock(connection: sa.Connection) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        return
    lift_time_limits(connection)
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
    # A change that waits for a table's lock blocks every query behind it.
    connection.exec_driver_sql("SET lock_timeout = '10s'")
