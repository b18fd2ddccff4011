"""Bringing a database up to this release's schema."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import sqlalchemy as sa
import tenacity
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from nexus.errors import SetupError
from nexus.store.database import Database, Transaction, describe_error
from nexus.store.schema import installation, metadata

_ADVISORY_LOCK = int.from_bytes(b"nexus")
_DEADLOCK = "40P01"


def upgrade(database: Database, revision: str = "head") -> tuple[str | None, str | None]:
    """Upgrade the schema, and return the revisions before and after.

    This is all or nothing, and safe to run twice at once.
    """
    config = _alembic_config()
    with connected(database) as connection:
        lock(connection)
        if (before := _revision(database, connection)) == _head() or is_newer(before):
            return before, before
        if database.is_postgresql and before is not None:
            _lock_tables(connection)
        config.attributes["connection"] = connection
        command.upgrade(config, revision)
    return before, _head()


def revision_of(database: Database) -> str | None:
    with connected(database) as connection:
        return _revision(database, connection)


def is_newer(revision: str | None) -> bool:
    """Return whether the revision is newer than this release's. Revisions are numbered in order."""
    return revision is not None and revision > _head()


def require_current(database: Database) -> None:
    """Refuse an older schema. Where processes share a database, an upgrade has to be one deliberate step."""
    if ((found := revision_of(database)) or "") < _head():
        state = f"has schema {found}" if found else "has no tables yet"
        raise SetupError(
            f"{database.description} {state}, and this release needs schema {_head()}. "
            "Run `nexus migrate` with the same --database-url first."
        )


def require_known(database: Database) -> None:
    """Refuse a newer schema before whole tables are copied, since it may have more tables."""
    if is_newer(found := revision_of(database)):
        raise SetupError(f"{database.description} has schema {found}. Use the release that made it.")


def installation_id(tx: Transaction) -> str:
    """Return the id that was made with the database, and that marks the Jobs which belong to it."""
    return str(tx.execute(sa.select(installation.c.id)).scalar_one())


@tenacity.retry(
    retry=tenacity.retry_if_exception(
        lambda error: getattr(getattr(error, "orig", None), "sqlstate", None) == _DEADLOCK
    ),
    stop=tenacity.stop_after_attempt(10),
    reraise=True,
)
def _lock_tables(connection: sa.Connection) -> None:
    """Lock all tables before the first change.

    Running processes lock them in other orders, and a deadlock later on would undo the whole migration.
    """
    names = sorted(metadata.tables.keys() & sa.inspect(connection).get_table_names())
    with connection.begin_nested():
        connection.exec_driver_sql(f"LOCK TABLE {', '.join(names)}")


def _alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", "nexus:migrations")
    return config


@cache
def _head() -> str:
    return str(ScriptDirectory.from_config(_alembic_config()).get_current_head())


def _revision(database: Database, connection: sa.Connection) -> str | None:
    """Return the database's revision.

    A newer schema is accepted unless it says that this release is too old for it.
    """
    revision = MigrationContext.configure(connection).get_current_revision()
    if is_newer(revision):
        release, schema = connection.execute(
            sa.select(*installation.c["oldest_release", "oldest_schema"])
        ).one()
        if is_newer(schema):
            raise SetupError(
                f"{database.description} has schema {revision}, from a newer release of Nexus. "
                f"The oldest release that can run on it is {release}."
            )
    return revision


@contextmanager
def connected(database: Database) -> Iterator[sa.Connection]:
    try:
        database.require_supported()
        with database.writer.begin() as connection:
            yield connection
    except sa.exc.DBAPIError as error:
        raise SetupError(f"Cannot use the database {database.description}: {describe_error(error)}") from None


def lift_time_limits(connection: sa.Connection) -> None:
    """Lift PostgreSQL's timeouts for work on whole tables.

    The connection is closed afterwards, and not reused without limits.
    """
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
