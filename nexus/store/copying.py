"""Copying a whole database to an SQLite file, and back. The file is the same for either kind of database."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from nexus.errors import SetupError
from nexus.store import migrate
from nexus.store.database import Database, Transaction
from nexus.store.queries.runs import IS_NO_RUNNER
from nexus.store.schema import contents, history, results, runs, tokens

ROWS_AT_ONCE = 500


def open_file(path: Path) -> closing[Database]:
    return closing(Database(sa.URL.create("sqlite", database=str(path)).render_as_string()))


def dump(database: Database, path: Path) -> None:
    """Write one consistent state of the database, at whatever schema it has, while others go on using it."""
    migrate.require_known(database)
    if not (revision := migrate.revision_of(database)):
        raise SetupError(f"{database.description} has no tables, so there is nothing to back up.")
    with migrate.connected(database) as source:
        if not database.is_postgresql:
            source.exec_driver_sql("VACUUM INTO ?", (str(path),))
            return
        source.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        migrate.lift_time_limits(source)
        with open_file(path) as copy:
            migrate.upgrade(copy, revision)
            with migrate.connected(copy) as target:
                migrate.lock(target)
                _copy_tables(source, target, _tables_of(target))


def load(database: Database, path: Path, prepare: Callable[[Transaction], None]) -> None:
    """Replace all that the database holds, and then call `prepare`, in one transaction.

    The database and the file are both at this release's schema. A token that is revoked in the database stays
    revoked.
    """
    with open_file(path) as copy, migrate.connected(copy) as source, migrate.connected(database) as target:
        migrate.lock(target)
        revoked = target.execute(tokens.select().where(tokens.c.revoked_at.is_not(None))).all()
        tables = _tables_of(source)
        _copy_tables(source, target, tables)
        for token in revoked:
            target.execute(tokens.update().where(tokens.c.id == token.id).values(revoked_at=token.revoked_at))
        if database.is_postgresql:
            _advance_sequences(target, tables)
        prepare(Transaction(target, database.clock()))


def change_whole(database: Database, change: Callable[[Transaction], None]) -> None:
    """Apply a change in one transaction, without the usual limits on its time."""
    with migrate.connected(database) as connection:
        migrate.lock(connection)
        change(Transaction(connection, database.clock()))


def object_keys(database: Database) -> Iterator[str]:
    """Yield the keys of all the objects that the database's runs refer to."""
    with migrate.connected(database) as connection:
        for key in (runs.c.payload_key, results.c.key, contents.c.key):
            if sa.inspect(connection).has_table(key.table.name):  # A backup may be of an earlier schema.
                yield from connection.execute(sa.select(key).where(key.is_not(None))).scalars()


def damaged_file(database: Database) -> Path | None:
    """Return the database's file, if it is an SQLite file that fails SQLite's own check."""
    if database.is_postgresql:
        return None
    try:
        with database.writer.connect() as connection:
            is_whole = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() == "ok"
    except sa.exc.DatabaseError as error:
        is_whole = not getattr(error.orig, "sqlite_errorname", "").startswith(
            ("SQLITE_CORRUPT", "SQLITE_NOTADB")
        )
    return None if is_whole else Path(str(database.writer.url.database))


def count_runs(tx: Transaction) -> int:
    """Runners are not counted. A backup may be of a schema that has none."""
    query = sa.select(sa.func.count()).select_from(runs)
    names = [each["name"] for each in sa.inspect(tx.connection).get_columns(runs.name)]
    return int(tx.execute(query.where(IS_NO_RUNNER) if "runner_of" in names else query).scalar_one())


def _tables_of(connection: sa.Connection) -> list[sa.Table]:
    """Return the tables of the SQLite side, since a PostgreSQL database may hold others' tables too."""
    found = sa.MetaData()
    found.reflect(connection)
    # The history comes last, because a trigger adds to it for each run that is copied.
    return sorted(found.sorted_tables, key=lambda table: table.name == history.name)


def _copy_tables(source: sa.Connection, target: sa.Connection, tables: list[sa.Table]) -> None:
    for table in reversed(tables):
        target.execute(table.delete())
    for table in tables:
        query = table.select()
        if table.name == history.name:
            target.execute(table.delete())
            # Only PostgreSQL orders events by their transactions.
            order = (
                sa.func.coalesce(table.c.transaction_id, 0) if target.dialect.name == "postgresql" else None
            )
            others = (column for column in table.c if column.name != "transaction_id")
            query = sa.select(*others, *([] if order is None else [order.label("transaction_id")]))
        with source.execute(query, execution_options={"yield_per": ROWS_AT_ONCE}) as rows:
            for some in rows.mappings().partitions(ROWS_AT_ONCE):
                target.execute(table.insert(), list(map(dict, some)))


def _advance_sequences(connection: sa.Connection, tables: list[sa.Table]) -> None:
    for table in tables:
        for column in table.primary_key:
            name = connection.execute(
                sa.select(sa.func.pg_get_serial_sequence(table.name, column.name))
            ).scalar()
            if name and (last := connection.execute(sa.select(sa.func.max(column))).scalar()):
                connection.execute(sa.select(sa.func.setval(name, last)))
