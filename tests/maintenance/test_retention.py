import dataclasses
import io
import math
import os
import time
import uuid

import msgspec
import pytest
import sqlalchemy as sa

from nexus.errors import Unavailable
from nexus.maintenance import retention
from nexus.maintenance.retention import Retention
from nexus.runs.records import AttemptId, Sweep
from nexus.runs.stages import Propagation
from nexus.service.attempts.reports import receive_result
from nexus.service.submit.intake import Batch, Submission
from nexus.store import schema
from nexus.store.queries import deliveries
from nexus.store.transitions.accept import TRUST_SECONDS
from tests.support.endings import cancel_run
from tests.support.pipeline import PERIODS

LARGE = b'{"rows": "%s"}' % (b"x" * 50_000)


def expire_after(pipeline, seconds):
    pipeline.clock.now += seconds
    for path in (pipeline.folder / "objects").iterdir():  # Their ages are on the real clock.
        os.utime(path, (0, 0))
    stage = Retention(pipeline.context)
    while stage.step() == retention.BREATH_SECONDS:
        pass


def count(pipeline, table):
    return pipeline.database.read(lambda tx: tx.execute(sa.text(f"SELECT count(*) FROM {table}")).scalar())


def test_a_run_goes_with_all_that_was_its_own_once_the_period_has_passed_since_its_end(pipeline):
    run_id = pipeline.start(parameters=LARGE, key="once")
    expire_after(pipeline, 2 * PERIODS.retention)
    receive_result(pipeline.context, AttemptId(run_id, 1), io.BytesIO(LARGE), len(LARGE), "a/b")
    cancel_run(pipeline, run_id)
    pipeline.clean_up()

    expire_after(pipeline, PERIODS.retention - 1)
    assert (pipeline.stages(run_id), len(pipeline.objects())) == (["COMPLETED"], 2)
    expire_after(pipeline, 2)

    assert [
        count(pipeline, table) for table in ("runs", "attempts", "history", "results", "configurations")
    ] == [0] * 5
    assert pipeline.objects() == []


def test_each_step_is_bounded(pipeline, monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 3)
    for _ in range(7):
        pipeline.submit(dry_run=True)
    pipeline.clock.now += PERIODS.retention + 1
    stage = Retention(pipeline.context)

    assert [stage.step() and count(pipeline, "runs") for _ in range(3)] == [4, 1, 0]


def test_a_run_stays_while_its_job_or_a_child_does(pipeline):
    with_job, parent = pipeline.start(), pipeline.submit("pass")
    child = pipeline.submit(parent_id=parent)
    cancel_run(pipeline, with_job)
    cancel_run(pipeline, parent, Propagation.ORPHAN)

    expire_after(pipeline, 2 * PERIODS.retention)
    assert (count(pipeline, "runs"), count(pipeline, "configurations")) == (3, 2)
    pipeline.clean_up()
    cancel_run(pipeline, child)
    expire_after(pipeline, 2 * PERIODS.retention)

    assert pipeline.all_runs() == []


def test_a_configuration_in_use_outlives_the_first_runs_that_had_it(pipeline):
    pipeline.submit(dry_run=True)
    pipeline.clock.now += 2 * PERIODS.retention
    time.sleep(TRUST_SECONDS)
    run_id = pipeline.submit()

    expire_after(pipeline, 0)
    pipeline.advance()

    assert [(run.id, run.stage) for run in pipeline.all_runs()] == [(run_id, "RUNNING")]


def test_old_objects_that_a_crash_or_an_outage_left_are_swept_and_others_are_not(pipeline, monkeypatch):
    def unavailable(key):
        raise Unavailable

    waiting = pipeline.submit(parameters=LARGE)
    pipeline.submit(parameters=LARGE, dry_run=True)
    for name in (f"{uuid.uuid4()}.payload", f"{waiting}.result-lost", ".draft-x", "notes.txt"):
        (pipeline.folder / "objects" / name).touch()
    with monkeypatch.context() as patch:
        patch.setattr(pipeline.context.objects, "delete", unavailable)
        with pytest.raises(Unavailable):
            expire_after(pipeline, PERIODS.retention + 1)

    being_stored = pipeline.folder / f"objects/{uuid.uuid4()}.payload"
    being_stored.touch()
    os.utime(being_stored, (0, pipeline.clock.now))
    Retention(pipeline.context).step()

    assert set(pipeline.objects()) == {f"{waiting}.payload", "notes.txt", being_stored.name}


def sweep_of(pipeline, size):
    sweep = Sweep(0, str(uuid.uuid4()), "sleep", None, size, None, None, pipeline.clock.now)
    row = {"id": sweep.id, "algorithm": "sleep", "created_at": sweep.created_at}
    pipeline.database.write(lambda tx: tx.execute(schema.sweeps.insert(), row))
    return sweep.id, pipeline.intake.submit_all(
        Batch([Submission("sleep", msgspec.Raw(b"{}"))] * size, sweep)
    )


def test_a_sweep_expires_whole_and_is_never_seen_with_rows_missing(pipeline, monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 2)
    _, (*early, late) = sweep_of(pipeline, 5)
    for run_id in early:
        cancel_run(pipeline, run_id)
    expire_after(pipeline, PERIODS.retention + 1)
    cancel_run(pipeline, late)
    expire_after(pipeline, PERIODS.retention - 1)
    assert (count(pipeline, "sweeps"), count(pipeline, "runs")) == (1, 5)

    pipeline.clock.now += 2
    stage = Retention(pipeline.context)
    left = [stage.step() and (count(pipeline, "sweeps"), count(pipeline, "runs")) for _ in range(3)]

    assert left == [(0, 3), (0, 1), (0, 0)]


def test_what_a_failed_run_came_after_stays_with_it_and_so_does_all_of_that_sweep(pipeline):
    _, (upstream, sibling) = sweep_of(pipeline, 2)
    dependent = pipeline.submit(after=(upstream,))
    for run_id in (upstream, sibling):
        cancel_run(pipeline, run_id)
    pipeline.clock.now += PERIODS.retention
    pipeline.release()

    expire_after(pipeline, 1)
    assert pipeline.stages(upstream, sibling, dependent) == ["CANCELLED", "CANCELLED", "SCHEDULING_FAILED"]
    expire_after(pipeline, PERIODS.retention)

    assert pipeline.all_runs() == []


def test_a_run_stays_until_its_webhook_has_been_delivered_or_given_up(pipeline):
    pipeline.context.webhook_prefixes = ("http://127.0.0.1:1/hooks",)
    run_id = pipeline.submit(dry_run=True, webhook="http://127.0.0.1:1/hooks")

    expire_after(pipeline, 2 * PERIODS.retention)
    assert count(pipeline, "runs") == 1
    delivery = deliveries.Delivery(run_id, "", 1, None)
    pipeline.database.write(deliveries.settle, [deliveries.Receipt(delivery, None, None, None, None)])
    expire_after(pipeline, 0)

    assert count(pipeline, "runs") == 0


def test_without_a_period_no_run_and_no_object_of_a_run_goes(pipeline):
    pipeline.context.periods = dataclasses.replace(PERIODS, retention=math.inf)
    pipeline.submit(parameters=LARGE, dry_run=True)
    (pipeline.folder / f"objects/{uuid.uuid4()}.payload").touch()

    expire_after(pipeline, 1000 * PERIODS.retention)

    assert (count(pipeline, "runs"), count(pipeline, "configurations"), len(pipeline.objects())) == (1, 1, 2)


def test_objects_that_cannot_be_deleted_hold_up_no_other(pipeline):
    ids = sorted(pipeline.submit(parameters=LARGE, dry_run=True) for _ in range(retention.MAX_FAILURES + 2))
    for run_id in ids[:-1]:
        (path := pipeline.folder / f"objects/{run_id}.payload").unlink()
        path.mkdir()
    pipeline.clock.now += PERIODS.retention + 1
    stage = Retention(pipeline.context)
    stage._next_scan = math.inf

    stage.step()
    stage.step()

    assert sorted(pipeline.objects()) == [f"{run_id}.payload" for run_id in ids[:-1]]
