"""SQLite keeps no statistics here, so it plans a query alike for ten runs and for ten million."""

import io
import re
from contextlib import closing

import pytest
import sqlalchemy as sa

from nexus.access.rights import UNLIMITED, Caller, Grant, Role
from nexus.maintenance.retention import Retention
from nexus.runs import outcomes
from nexus.runs.filters import RunFilter
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation, Stage
from nexus.service.attempts.reports import receive_result
from nexus.service.cancel import cancel
from nexus.store.queries import runs, sweeps
from nexus.store.queries.work import launches
from nexus.store.queries.work.shards import due_work
from nexus.store.transitions.attempts import observe
from nexus.store.transitions.finish import finish
from tests.support import migrated
from tests.support.manifests import template
from tests.support.pipeline import Pipeline
from tests.support.processes import eventually

BATCH = 8  # For a shorter list of ids, the planner would take their index anyway.
READS_THROUGH = re.compile(r"SCAN (runs|attempts|history|results)\b|ix_runs_(stage|algorithm)")
THE_OLDEST = re.compile(r"FROM runs ORDER BY runs.seq\s+LIMIT")  # This scan stops at its first row.


@pytest.fixture
def database_url(tmp_path):
    return migrated.sqlite_file(tmp_path / "nexus.db")


@pytest.fixture
def statements():
    seen = {}

    def note(connection, cursor, statement, parameters, context, is_many):
        seen[statement] = parameters[0] if is_many else parameters

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    yield seen
    sa.event.remove(sa.Engine, "before_cursor_execute", note)


def live_and_expire(pipeline):
    pipeline.define(template("memo", dispatch={"memoizeSeconds": 60}))
    first = [pipeline.submit(name) for name in ("memo", "fail", "sleep") for _ in range(BATCH)]
    for _ in range(BATCH):
        pipeline.submit("pass", parent_id=first[-1])
        pipeline.submit("pass", after=tuple(first[: 2 * BATCH]))
    pipeline.advance()
    pipeline.database.write(observe.note_signs_of_life, [AttemptId(first[-2], 1)])
    pipeline.database.read(due_work, ["local"])
    receive_result(pipeline.context, AttemptId(first[-2], 1), io.BytesIO(b"1"), 1, "a/b")
    for run_id in first[-BATCH:]:
        cancel(pipeline.context, run_id, "test", "", Propagation.BACKGROUND)

    def is_all_gone():
        pipeline.clock.now += pipeline.context.periods.retention
        for step in (pipeline.advance, pipeline.conclude, pipeline.release, pipeline.clean_up):
            step()
        Retention(pipeline.context).step()
        return not pipeline.database.read(
            lambda tx: tx.execute(sa.text("SELECT max(seq) FROM runs")).scalar()
        )

    eventually(is_all_gone)


def test_no_step_of_a_runs_life_reads_through_the_other_runs(database, tmp_path, statements):
    with closing(Pipeline(database, tmp_path, slots=4 * BATCH)) as pipeline:
        live_and_expire(pipeline)

    with database.writer.connect() as connection:
        steps = [
            (step.detail, statement)
            for statement, parameters in list(statements.items())
            for step in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters)
        ]

    assert len(steps) > 100
    assert [each for each in steps if READS_THROUGH.search(each[0]) and not THE_OLDEST.search(each[1])] == []


def add_running_rows(tx, first, last):
    numbers = f"WITH RECURSIVE each (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM each WHERE n < {last})"
    for statement in (
        f"""{numbers} INSERT INTO runs (id, algorithm, stage, queue, rank, configuration_id, content_hash,
            received_by_host, received_at, modified_at, payload_size, payload_body, sweep_id, sweep_row)
        SELECT n, 'a', 'RUNNING', 'default', 0, '', '', '', 0, 0, 0, '', 'sweep', n FROM each""",
        f"""{numbers} INSERT INTO attempts (run_seq, number, shard, shape, state, job_uid)
        SELECT n, 1, 'east', '', 'STARTED', n FROM each""",
    ):
        tx.execute(sa.text(statement))


def work_done(tx, query):
    """Return the query's work in instructions of SQLite's virtual machine. Its changes are undone."""
    connection, steps = tx.connection.connection.dbapi_connection, []
    with tx.connection.begin_nested() as savepoint:
        connection.set_progress_handler(lambda: steps.append(1), 1)
        query(tx)
        connection.set_progress_handler(None, 1)
        savepoint.rollback()
    return len(steps)


IDS = [str(number) for number in range(1, BATCH + 1)]
OF_TWO_ALGORITHMS = Caller("team", (Grant(Role.VIEWER, algorithms=("a", "b")),))
AN_ALGORITHM = Caller("team", UNLIMITED, AttemptId("1", 1))
QUERIES = {
    "resuming a sweep": lambda tx: sweeps.occupants(tx, [("sweep", int(each)) for each in IDS]),
    "cancelling": lambda tx: finish(tx, {"1": outcomes.cancelled_with("0", Stage.FAILED)}),
    "finding parents' Jobs": lambda tx: launches._live_jobs(tx, "east", set(IDS)),
    "a limited token's list": lambda tx: runs.newest(tx, RunFilter(), 10, None, OF_TWO_ALGORITHMS),
    "an algorithm's list": lambda tx: runs.newest(tx, RunFilter("a"), 10, None, AN_ALGORITHM),
}


@pytest.mark.parametrize("name", QUERIES)
def test_the_work_does_not_grow_with_the_other_runs(database, name):
    database.write(add_running_rows, 1, 100)
    among_few = database.write(work_done, QUERIES[name])
    database.write(add_running_rows, 101, 1000)

    assert database.write(work_done, QUERIES[name]) < 1.5 * among_few
