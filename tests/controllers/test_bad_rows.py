"""Each loop is given one bad row among good ones. The good ones go on, and the bad one is shown."""

import asyncio
import dataclasses
import io
import threading

import pytest
import sqlalchemy as sa

from nexus.access.rights import ANYONE
from nexus.admission.capacity import Cordon
from nexus.controllers import launch, supervise
from nexus.kube import informer
from nexus.maintenance.retention import Retention
from nexus.runs.filters import RunFilter
from nexus.runs.records import AttemptId
from nexus.runtime import quarantine
from nexus.service.attempts.reports import receive_result
from nexus.service.reading import export
from nexus.service.reading.links import payload_link
from nexus.service.retry import retry
from nexus.store.queries import recommendations
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.recommendations import MemoryRecommendation
from nexus.store.queries.work import launches
from nexus.store.transitions import accept
from tests.maintenance.test_retention import LARGE
from tests.support.endings import cancel_run
from tests.support.manifests import queue, template
from tests.support.pipeline import PERIODS


def execute(pipeline, *statements):
    pipeline.database.write(lambda tx: [tx.execute(sa.text(each)) for each in statements])


def spoil(pipeline, run_id):
    """Make the database refuse every further line of this run's history, and its deletion."""
    seq = pipeline.run(run_id).seq
    for name, event, table, row in (
        ("a", "INSERT", "history", "new.run_seq"),
        ("b", "DELETE", "runs", "old.seq"),
    ):
        trigger = f"CREATE TRIGGER spoil_{name} BEFORE {event} ON {table} FOR EACH ROW WHEN ({row} = {seq})"
        if pipeline.database.is_postgresql:
            body = "LANGUAGE plpgsql AS $$ BEGIN RAISE data_corrupted; END $$"
            function = f"CREATE OR REPLACE FUNCTION fail() RETURNS trigger {body}"
            execute(pipeline, function, f"{trigger} EXECUTE FUNCTION fail()")
        else:
            execute(pipeline, f"{trigger} BEGIN SELECT RAISE(ABORT, 'bad'); END")


def mend(pipeline):
    on = (" ON history", " ON runs") if pipeline.database.is_postgresql else ("", "")
    execute(pipeline, f"DROP TRIGGER spoil_a{on[0]}", f"DROP TRIGGER spoil_b{on[1]}")
    pipeline.clock.now += 2 * quarantine.RETRY_SECONDS


def scheduling(pipeline):
    ids = [pipeline.submit() for _ in range(2)]
    return ids, pipeline.schedule, lambda run: run.attempt is not None


def committing(pipeline):
    ids = [pipeline.submit() for _ in range(2)]
    pipeline.schedule()

    return ids, pipeline.launch, lambda run: run.stage == "RUNNING"


def supervising(pipeline):
    ids = [pipeline.submit("pass") for _ in range(2)]
    pipeline.schedule()
    pipeline.launch()
    for run_id in ids:
        pipeline.await_job_end(run_id)
    return ids, pipeline.supervise, lambda run: run.stage == "COMPLETED"


def concluding(pipeline):
    pipeline.context.periods = dataclasses.replace(PERIODS, report_grace=2)
    ids, step, is_done = supervising(pipeline)
    step()
    pipeline.clock.now += 2
    return ids, pipeline.conclude, is_done


def releasing(pipeline):
    ids = [pipeline.submit(not_before=pipeline.clock.now + 1) for _ in range(2)]
    pipeline.clock.now += 1
    return ids, pipeline.release, lambda run: run.lane is not None


def giving_up(pipeline):
    pipeline.define(template("impatient", dispatch={"maxWaitSeconds": 1}))
    pipeline.lose("local")
    ids = [pipeline.submit("impatient") for _ in range(2)]
    pipeline.clock.now += 2
    return ids, pipeline.schedule, lambda run: run.stage == "SCHEDULING_FAILED"


def moving(pipeline):
    ids = [pipeline.submit() for _ in range(2)]
    pipeline.schedule()
    pipeline.database.write(shard_queries.set_cordon, "local", Cordon(is_draining=True))
    pipeline.clock.now += 2
    return ids, pipeline.schedule, lambda run: run.lane is not None


def expiring(pipeline):
    ids = [pipeline.submit(dry_run=True) for _ in range(2)]
    pipeline.clock.now += PERIODS.retention + 1
    return ids, Retention(pipeline.context).step, lambda run: run is None


@pytest.mark.parametrize(
    "loop", [scheduling, committing, supervising, concluding, releasing, giving_up, moving, expiring]
)
def test_a_row_that_cannot_be_written_waits_alone_and_goes_on_once_it_is_mended(pipeline, loop):
    (bad, good), step, is_done = loop(pipeline)
    spoil(pipeline, bad)

    step()
    assert [is_done(pipeline.run(run_id)) for run_id in (bad, good)] == [False, True]
    assert pipeline.context.quarantine.sizes().total() == 1

    mend(pipeline)
    step()
    assert is_done(pipeline.run(bad))
    pipeline.clock.now += quarantine.FORGET_SECONDS
    assert not pipeline.context.quarantine.sizes()


def test_a_stray_job_that_cannot_be_removed_is_skipped_for_a_while_and_holds_up_no_other(
    pipeline, monkeypatch
):
    ids = [pipeline.submit() for _ in range(2)]
    pipeline.schedule()
    due = pipeline.database.read(launches.due, "local", 2)
    for run_id in ids:
        cancel_run(pipeline, run_id)
    pipeline.clean_up()
    for each in due:  # A slow launcher creates the Jobs after their runs are over, which makes them strays.
        launch._create(pipeline.context, pipeline.shard, each)
    remove, tried = pipeline.shard.remove, []

    def fail_the_first_time(name, *rest):
        tried.append(name)
        if len(tried) == 1:
            raise ValueError("This error is not an outage.")
        return remove(name, *rest)

    monkeypatch.setattr(pipeline.shard, "remove", fail_the_first_time)
    monkeypatch.setattr(supervise, "CALLS_PER_UPDATE", 1)

    for _ in range(3):
        pipeline.supervise()
    bad = tried[0]
    assert (tried.count(bad), [run_id for run_id in ids if pipeline.job(run_id)]) == (1, [bad])

    pipeline.clock.now += quarantine.RETRY_SECONDS
    pipeline.supervise()
    assert pipeline.job(bad) is None


def test_a_job_result_that_cannot_be_read_fails_its_own_run(pipeline):
    (bad, good), conclude, _ = concluding(pipeline)
    execute(pipeline, f"UPDATE attempts SET verdict = '{{\\[' WHERE run_seq = {pipeline.run(bad).seq}")

    conclude()

    assert (pipeline.run(bad).failure_kind, pipeline.stages(bad, good)) == (
        "internal-error",
        ["FAILED", "COMPLETED"],
    )


def test_a_configuration_that_cannot_be_read_holds_up_only_its_runs_and_they_say_so(pipeline):
    bad, good = pipeline.submit("pass"), pipeline.submit()
    execute(
        pipeline,
        f"UPDATE configurations SET document = '{{}}' WHERE id = '{pipeline.run(bad).configuration_id}'",
    )

    pipeline.advance()

    assert pipeline.stages(bad, good) == ["BUFFERED", "RUNNING"]
    assert "configuration cannot be read" in pipeline.why(bad).text
    assert bad in payload_link(pipeline.context, pipeline.run(bad))


def test_a_missing_object_spoils_only_its_own_row_of_an_export_or_a_retry(pipeline):
    bad, good = ids = [pipeline.start(parameters=LARGE) for _ in range(2)]
    for run_id in ids:
        receive_result(pipeline.context, AttemptId(run_id, 1), io.BytesIO(LARGE), len(LARGE), "a/b")
        cancel_run(pipeline, run_id)
    for path in (pipeline.folder / "objects").glob(f"{bad}.*"):
        path.unlink()

    first, second = export.records(pipeline.context, RunFilter(), ANYONE)
    answers = retry(pipeline.context, pipeline.intake, ANYONE, [pipeline.run(run_id) for run_id in ids])

    assert ("object store has no" in first.error, second.error, len(second.result) > 50_000) == (
        True,
        None,
        True,
    )
    assert ("object store has no" in str(answers[bad]), pipeline.stages(answers[good])) == (
        True,
        ["BUFFERED"],
    )


def test_a_size_that_is_learnt_during_a_round_is_not_admitted_as_the_old_one(pipeline, monkeypatch):
    growth = {"memoryGrowth": {"max": "16Gi"}, "queue": "small"}
    pipeline.define(
        template("grows", computeResources={"limits": {"memory": "1Gi"}}, dispatch=growth),
        queue("small", quota={"memory": "4Gi"}),
    )
    ids = [pipeline.submit("grows") for _ in range(2)]
    write = pipeline.context.write

    def learn_and_write(*arguments):
        monkeypatch.undo()
        recommendation = MemoryRecommendation("grows", "localhost/busybox:local", 4 << 30)
        pipeline.database.write(recommendations.recommend, [recommendation.document])
        pipeline.release()
        return write(*arguments)

    monkeypatch.setattr(pipeline.context, "write", learn_and_write)
    pipeline.schedule()
    pipeline.schedule()

    assert [pipeline.run(run_id).attempt is not None for run_id in ids] == [True, False]


def test_an_object_that_a_watch_cannot_read_hides_no_other():
    class Cluster:
        def call(self, *_):
            return {"metadata": {"resourceVersion": "1"}, "items": [{"n": 1}, {}, {"n": 2}]}

        def stream(self, *_):
            return (
                {"type": "ADDED", "object": {"metadata": {"resourceVersion": "2"}} | n}
                for n in ({}, {"n": 3})
            )

    events = informer.list_and_watch(Cluster(), "/things", {}, lambda thing: thing["n"], threading.Event())

    assert [next(events), next(events)] == [informer.Listed([1, 2]), informer.Changed(3, deleted=False)]


def test_a_submission_that_breaks_the_writer_fails_alone(pipeline, monkeypatch):
    row = accept._row
    monkeypatch.setattr(accept, "_row", lambda run, *rest: row(run, *rest) if run.tag else 1 / 0)

    async def submit_together():
        each = [pipeline.submitting(tag=tag) for tag in ("a", None, "b", "c")]
        return await asyncio.gather(*each, return_exceptions=True)

    assert list(map(type, asyncio.run(submit_together()))) == [str, ZeroDivisionError, str, str]
