import asyncio
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pytest
import sqlalchemy as sa

from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import Conflict, InvalidRequest, Unavailable
from nexus.service.submit.buffer import Buffer
from nexus.service.submit.intake import Intake, Submission
from nexus.store.database import Database
from nexus.store.queries import runs
from nexus.store.transitions import accept

LARGE = b'{"text": "%s"}' % (b"x" * 100_000)


def together(*submitting):
    async def gather():
        return await asyncio.gather(*submitting, return_exceptions=True)

    return asyncio.run(gather())


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that was written."""
    sizes, store = [], accept.store_each
    monkeypatch.setattr(
        accept,
        "store_each",
        lambda tx, batch, *rest: sizes.append(len(batch)) or store(tx, batch, *rest),
    )
    return sizes


def test_concurrent_submissions_share_commits_and_keep_their_own_payloads(pipeline, batches):
    ids = together(*(pipeline.submitting(parameters=b'{"n": %d}' % n, tag=f"é'{n}") for n in range(600)))

    assert len(batches) < 60
    for n in (0, 299, 599):
        run = pipeline.run(ids[n])
        assert (run.tag, pipeline.database.read(runs.payload, run).body) == (f"é'{n}", b'{"n": %d}' % n)
        assert pipeline.history(run.id) == ["Accepted."]


def test_a_row_that_the_database_rejects_fails_alone(pipeline):
    priorities = [2**70 if n == 17 else 0 for n in range(40)]

    answers = together(*(pipeline.submitting(priority=priority) for priority in priorities))

    assert isinstance(answers.pop(17), InvalidRequest)
    assert sorted(answers) == sorted(run.id for run in pipeline.all_runs())


def test_a_full_buffer_refuses_at_once_and_stores_none_of_those(pipeline):
    with closing(Buffer(pipeline.context, capacity=5)) as buffer:
        pipeline.intake = Intake(pipeline.context, pipeline.catalog, pipeline.queues, buffer)

        answers = together(*(pipeline.submitting() for _ in range(8)))

        assert [isinstance(answer, Unavailable) for answer in answers] == [False] * 5 + [True] * 3
        assert len(pipeline.all_runs()) == 5
        assert pipeline.run(pipeline.submit())


def test_nobody_is_answered_before_the_commit(pipeline, monkeypatch):
    may_commit, store = threading.Event(), accept.store_each
    monkeypatch.setattr(accept, "store_each", lambda *arguments: may_commit.wait(10) and store(*arguments))

    async def check():
        submitting = asyncio.ensure_future(pipeline.submitting())
        done, _ = await asyncio.wait([submitting], timeout=0.2)
        may_commit.set()
        return done, await submitting

    early, run_id = asyncio.run(check())

    assert not early
    assert pipeline.run(run_id)


def test_a_commit_whose_reply_is_lost_gives_one_run(pipeline, monkeypatch):
    store, calls = accept.store_each, []

    def lose_first_reply(*arguments):
        calls.append(store(*arguments))
        if len(calls) == 1:
            raise sa.exc.OperationalError("COMMIT", None, ConnectionResetError())
        return calls[-1]

    monkeypatch.setattr(accept, "store_each", lose_first_reply)

    run_id = pipeline.submit()

    assert calls == [[run_id], [run_id]]
    assert [run.id for run in pipeline.all_runs()] == [run_id]
    assert pipeline.history(run_id) == ["Accepted."]


@pytest.mark.parametrize("parameters", [b'{"a": 1}', LARGE], ids=["inline", "large"])
def test_one_key_gives_one_run_even_concurrently(pipeline, parameters):
    ids = together(*(pipeline.submitting(parameters=parameters, key="k") for _ in range(20)))

    assert set(ids) == {run.id for run in pipeline.all_runs()} == {ids[0]}
    assert len(pipeline.objects()) == (parameters is LARGE)


def test_one_key_gives_one_run_across_writers(pipeline, database_url):
    with closing(Database(database_url)) as other_database:
        other = dataclasses.replace(pipeline.context, database=other_database)
        with closing(Buffer(other, 100)) as buffer, ThreadPoolExecutor(2) as pool:
            intakes = [pipeline.intake, Intake(other, pipeline.catalog, pipeline.queues, buffer)]
            submission = Submission("sleep", msgspec.Raw(b"{}"))
            first, second = pool.map(
                lambda intake: together(*(intake.submit(submission, f"key {n}") for n in range(50))), intakes
            )

    assert first == second
    assert len(pipeline.all_runs()) == 50


@pytest.mark.parametrize(
    "change",
    [{"parameters": LARGE}, {"tag": "t"}, {"algorithm": "pass"}, {"algorithm": "unknown"}, {"dry_run": True}],
    ids=lambda change: next(iter(change)),
)
def test_a_key_with_another_request_is_refused(pipeline, change):
    run_id = pipeline.submit(key="k")

    with pytest.raises(Conflict, match=run_id):
        pipeline.submit(key="k", **change)
    assert (len(pipeline.all_runs()), pipeline.objects()) == (1, [])


def test_a_repeat_gets_its_run_after_the_template_has_gone(pipeline):
    run_id = pipeline.submit(parameters=b'{"a": 1}', key="k")
    pipeline.catalog._publish(CatalogSnapshot([]))

    assert pipeline.submit(parameters=b'{ "a":1 }', key="k") == run_id


def test_a_configuration_is_stored_once(pipeline):
    for _ in range(3):
        pipeline.submit()

    assert (
        pipeline.database.read(lambda tx: tx.execute(sa.text("SELECT count(*) FROM configurations")).scalar())
        == 1
    )
