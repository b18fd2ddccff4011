"""The writer commits the writes of a process together, and keeps each caller from harming the others."""

import asyncio
import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

import nexus
from nexus.errors import Forbidden, Unavailable
from nexus.runs.records import AttemptId
from nexus.service.attempts.reports import receive_result, serve_payload
from nexus.store.queries import runs
from nexus.store.queries.fleet import leases
from nexus.store.writer import Operation
from tests.controllers.test_bad_rows import spoil
from tests.support.pipeline import Pipeline
from tests.support.processes import eventually
from tests.support.statements import writes


def report(pipeline, run_id, body=b"1"):
    return receive_result(pipeline.context, AttemptId(run_id, 1), io.BytesIO(body), len(body), "a/b")


def in_one_batch(pipeline, *calls, error=None):
    """Make the calls while the writer is busy, and return their futures."""
    writer, may_commit = pipeline.context.writer, threading.Event()

    def block(_, items):
        may_commit.wait(30)
        if error:
            raise error
        return items

    with ThreadPoolExecutor(len(calls) + 1) as pool:
        futures = []
        for call in (lambda: writer.write(Operation(block), None), *calls):
            futures.append(pool.submit(call))
            eventually(lambda: len(writer._line) == len(futures))
        may_commit.set()
    return futures[1:]


def test_accepts_reports_and_payload_reads_share_one_commit(database, tmp_path):
    with closing(Pipeline(database, tmp_path, slots=6)) as pipeline:
        pipeline.shard.starts_at_once = False
        *reporting, asking = ids = [pipeline.submit() for _ in range(6)]
        pipeline.schedule()
        pipeline.launch()

        with writes(database) as seen:
            *stored, repeat, payload, accepted = in_one_batch(
                pipeline,
                *(lambda each=each: report(pipeline, each, each.encode()) for each in reporting),
                lambda: report(pipeline, ids[0], b"another"),
                lambda: serve_payload(pipeline.context, pipeline.run(asking), AttemptId(asking, 1)),
                pipeline.submit,
            )

        assert (len(seen), len(seen[1]) < 15) == (2, True)
        assert [each.result() for each in (*stored, repeat)] == [True] * 5 + [False]
        assert [database.read(runs.result, each).body.decode() for each in reporting] == reporting
        assert (payload.result().body, bool(pipeline.run(asking).attempt.started_at)) == (b"{}", True)
        assert pipeline.stages(accepted.result()) == ["BUFFERED"]
        assert sorted(pipeline.notifier.finished) == sorted(reporting)


def test_a_bad_or_refused_report_fails_alone(pipeline):
    bad, good = pipeline.start(), pipeline.start()
    spoil(pipeline, bad)

    answers = in_one_batch(
        pipeline, *(lambda each=each: report(pipeline, each) for each in (bad, "gone", good))
    )

    assert isinstance(answers[0].exception(), sa.exc.DBAPIError)
    assert (type(answers[1].exception()), answers[2].result()) == (Forbidden, True)
    assert pipeline.stages(bad, good) == ["RUNNING", "COMPLETED"]


def test_those_who_wait_behind_an_outage_are_told_at_once(pipeline):
    run_id = pipeline.start()

    (answer,) = in_one_batch(pipeline, lambda: report(pipeline, run_id), error=Unavailable("down"))

    assert (type(answer.exception()), pipeline.stages(run_id)) == (Unavailable, ["RUNNING"])
    assert report(pipeline, run_id)


@pytest.mark.slow
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("needed_as", ["the run", "its dependent", "parent_id", "after"])
def test_a_run_that_another_process_has_locked_delays_no_other_write(pipeline, needed_as):
    first, free = pipeline.start(), pipeline.start()
    locked = pipeline.submit(after=(first,)) if needed_as == "its dependent" else first
    link = {"parent_id": {"parent_id": first}, "after": {"after": (first,)}}.get(needed_as)

    async def while_locked(other):
        other.execute(sa.text("SELECT 1 FROM runs WHERE id = :id FOR NO KEY UPDATE"), {"id": locked})
        waiting = asyncio.ensure_future(
            pipeline.submitting(**link) if link else asyncio.to_thread(report, pipeline, first)
        )
        is_awaited = sa.text("SELECT count(*) FROM pg_locks WHERE NOT granted")
        await asyncio.to_thread(eventually, lambda: other.execute(is_awaited).scalar())

        assert await asyncio.to_thread(report, pipeline, free)
        assert pipeline.stages(await pipeline.submitting()) == ["BUFFERED"]
        assert (waiting.done(), other.execute(sa.text("SELECT 1")).scalar()) == (False, 1)
        other.commit()
        return await waiting

    with pipeline.database.writer.connect() as other:
        assert asyncio.run(while_locked(other))


def test_a_notification_that_fails_does_not_fail_the_write(pipeline, monkeypatch):
    run_id = pipeline.start()
    monkeypatch.setattr(pipeline.notifier, "runs_finished", lambda _: 1 / 0)

    assert report(pipeline, run_id)


@pytest.mark.parametrize("algorithm", ["sleep", "pass"], ids=["it reports", "it only exits"])
def test_a_lone_local_run_gets_its_outcome_in_four_writes(pipeline, algorithm):
    pipeline.context.lease = leases.Lease("shard local", 1)  # Checking the lease takes a statement too.
    pipeline.submit(dry_run=True)

    with writes(pipeline.database) as seen:
        run_id = pipeline.submit(algorithm)
        pipeline.schedule()
        pipeline.launch()
        if algorithm == "sleep":
            serve_payload(pipeline.context, pipeline.run(run_id), AttemptId(run_id, 1))
            report(pipeline, run_id)
        else:
            pipeline.await_job_end(run_id)
            pipeline.supervise()

    assert (pipeline.stages(run_id), len(seen)) == (["COMPLETED"], 4)
    assert sum(map(len, seen)) <= 20, seen


def test_only_transitions_change_runs_and_attempts():
    store = Path(nexus.__file__).parent / "store"
    change = re.compile(
        r"\b(runs|attempts)\.(update|insert|delete)\(|(insert_new\(tx, |upsert\()(runs|attempts)\b"
    )

    changing = {path.relative_to(store) for path in store.rglob("*.py") if change.search(path.read_text())}

    assert {path.parts[0] for path in changing} == {"transitions"}
