"""A Job's result waits for a report that may be on its way."""

import dataclasses
import io

import pytest

from nexus.errors import Forbidden
from nexus.runs import outcomes
from nexus.runs.job_results import STOPPING_SECONDS
from nexus.runs.jobs import Condition, JobResult, JobState, Reason
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation
from nexus.service.attempts.reports import receive_outcome, receive_result
from nexus.shards.protocol import WatchUpdate
from nexus.store.queries.fleet import shards as shard_queries
from tests.support.pipeline import PERIODS

GRACE = 2


@pytest.fixture(autouse=True)
def with_grace(pipeline):
    pipeline.context.periods = dataclasses.replace(PERIODS, report_grace=GRACE, keep_jobs=0)


def judged_run(pipeline, algorithm):
    run_id = pipeline.start(algorithm)
    pipeline.await_job_end(run_id)
    pipeline.supervise()
    return run_id


def conclude_after(pipeline, seconds):
    pipeline.clock.now += seconds
    pipeline.conclude()


def show(pipeline, run_id, **state):
    job = JobState(AttemptId(run_id, 1), pipeline.run(run_id).attempt.job_uid, **state)
    pipeline.supervisor.observe(WatchUpdate([job]))
    return job


@pytest.mark.parametrize(
    ("algorithm", "error", "stage"), [("fail", "", "COMPLETED"), ("pass", "boom", "FAILED")]
)
def test_a_report_that_follows_the_job_result_overrides_it(pipeline, algorithm, error, stage):
    run_id = judged_run(pipeline, algorithm)
    conclude_after(pipeline, GRACE / 2)
    loads = pipeline.database.read(shard_queries.loads)
    assert ("a moment left" in pipeline.reason(run_id), loads[0].held.total()) == (True, 0)

    receive_outcome(
        pipeline.context, pipeline.run(run_id), outcomes.reported("u", error, ""), AttemptId(run_id, 1)
    )
    conclude_after(pipeline, GRACE)

    run = pipeline.run(run_id)
    assert (run.stage, run.failure_cause or "", run.failure_kind) == (stage, error, None)


def test_without_a_report_the_job_result_stands_and_only_then_does_the_job_go(pipeline):
    run_id = judged_run(pipeline, "fail")
    pipeline.clock.now += GRACE
    pipeline.clean_up()
    assert pipeline.job(run_id)

    conclude_after(pipeline, 1)
    pipeline.clean_up()

    assert (pipeline.run(run_id).failure_kind, pipeline.job(run_id)) == ("fatal-exit", None)
    assert pipeline.log(run_id) == "a\ufffdb"
    with pytest.raises(Forbidden):
        receive_result(pipeline.context, AttemptId(run_id, 1), io.BytesIO(b"late"), 4, "text/plain")


def test_a_job_that_is_deleted_after_its_result_keeps_it(pipeline):
    run_id = pipeline.start()
    job = show(pipeline, run_id, result=JobResult.OUT_OF_TIME)

    pipeline.shard.remove(run_id, job.uid, Propagation.BACKGROUND)
    pipeline.supervise()
    conclude_after(pipeline, GRACE)

    assert pipeline.stages(run_id) == ["DEADLINE_EXCEEDED"]


def test_a_pod_that_never_stops_after_its_deadline_is_given_up_on(pipeline):
    run_id = pipeline.start()
    show(pipeline, run_id, result=JobResult.OUT_OF_TIME)
    conclude_after(pipeline, STOPPING_SECONDS)
    show(pipeline, run_id, result=JobResult.OUT_OF_TIME)
    assert pipeline.stages(run_id) == ["RUNNING"]

    conclude_after(pipeline, GRACE)
    pipeline.clean_up()

    assert (pipeline.stages(run_id), pipeline.job(run_id)) == (["DEADLINE_EXCEEDED"], None)


def test_a_start_grace_begins_again_after_an_outage_and_a_stale_watch_fails_no_run(pipeline, monkeypatch):
    blocked, healthy = pipeline.start(), pipeline.start()
    stuck = {"condition": Condition(Reason.MISSING_SECRET, "no such secret")}
    job, find = show(pipeline, blocked, **stuck), pipeline.shard.find
    monkeypatch.setattr(
        pipeline.shard, "find", lambda attempt: job if attempt == job.attempt else find(attempt)
    )

    pipeline.supervisor.observe(WatchUpdate(problem="cut off"))
    pipeline.clock.now += 10 * PERIODS.start_grace
    pipeline.supervisor.observe(WatchUpdate([job], is_listing=True))
    show(pipeline, healthy, **stuck)
    assert pipeline.stages(blocked, healthy) == ["RUNNING", "RUNNING"]
    pipeline.clock.now += PERIODS.start_grace
    pipeline.supervisor.observe(WatchUpdate())

    assert pipeline.stages(blocked, healthy) == ["FAILED", "RUNNING"], "one of its containers had started"
    assert pipeline.run(blocked).failure_cause == f"{outcomes.FATAL_ERROR}: BackOff. A Secret is missing."
