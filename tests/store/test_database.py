import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from nexus.errors import SetupError
from nexus.store import history, leases, schema
from nexus.store.database import Database
from nexus.store.migrate import upgrade
from tests.support.nexus import nexus
from tests.support.processes import eventually


def scalar(database, statement):
    return database.write(lambda tx: tx.execute(sa.text(statement)).scalar())


def test_the_migrations_give_the_schema_that_the_code_expects(database):
    with database.writer.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_two_upgrades_at_once_make_one_installation(database_url, tmp_path):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: nexus("migrate", "--database-url", database_url), range(2)))

    assert sorted("is already at" in result.stdout for result in results) == [False, True], results
    with closing(Database(database_url)) as database:
        assert scalar(database, "SELECT count(*) FROM installation") == 1


def test_a_database_from_a_newer_release_is_refused(database):
    scalar(database, "UPDATE alembic_version SET version_num = '9999' RETURNING 1")

    with pytest.raises(SetupError, match="newer release"):
        upgrade(database)


def test_sqlite_syncs_every_commit_to_its_log(tmp_path):
    with closing(Database(f"sqlite:///{tmp_path}/a.db")) as database:
        assert (scalar(database, "PRAGMA journal_mode"), scalar(database, "PRAGMA synchronous")) == ("wal", 2)


def test_a_lease_passes_on_only_after_it_expires_and_then_fences_its_old_holder(database):
    first = database.write(leases.acquire, "duty", "one", 10)

    assert database.write(leases.acquire, "duty", "two", 10) is None
    assert database.write(leases.is_still_held, first)
    database.clock.now += 10
    assert database.write(leases.acquire, "duty", "two", 10)
    assert not database.write(leases.is_still_held, first)


def test_tailing_the_history_skips_no_event_of_a_slow_transaction(pipeline, database):
    run_id = pipeline.submit()
    seen, cursor = [], history.START

    def tail():
        nonlocal cursor
        events, cursor = database.read(history.after, cursor, 100)
        seen.extend(event.message for event in events)
        return seen

    has_written, may_commit = threading.Event(), threading.Event()

    def write_slowly(tx):
        history.append(tx, [run_id], "slow")
        has_written.set()
        may_commit.wait(10)

    with ThreadPoolExecutor() as pool:
        pool.submit(database.write, write_slowly)
        has_written.wait(10)
        quick = pool.submit(database.write, history.append, [run_id], "quick")
        if database.writer.dialect.name == "postgresql":  # On SQLite the second writer has to queue.
            quick.result()
        tail()
        may_commit.set()

    eventually(lambda: "quick" in tail())  # Any open transaction on the server holds events back.
    assert seen == ["Accepted.", "slow", "quick"]
