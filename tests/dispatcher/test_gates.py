"""Dependencies, delays, a sweep's limit, memoization and retries."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from nexus.access.rights import ANYONE
from nexus.maintenance.retention import Retention
from nexus.runs.records import Sweep
from nexus.runs.stages import Propagation
from nexus.service.cancel import cancel
from nexus.service.retry import retry
from nexus.service.submit.intake import Batch, Submission
from nexus.store.queries import runs, sweeps
from nexus.store.queries.relations import dependencies
from nexus.store.transitions import gate
from tests.support.endings import fail, succeed
from tests.support.manifests import template

DAY = 86_400


def queued(pipeline, *run_ids):
    pipeline.release()
    return [pipeline.run(run_id).lane is not None for run_id in run_ids]


def start_sweep(pipeline, limit):
    wanted = Sweep(0, "s", "sleep", None, None, limit, None, pipeline.clock())
    return pipeline.database.write(gate.start_sweep, wanted, sweeps.SweepStart())


def add_rows(pipeline, sweep, count, **fields):
    return pipeline.intake.submit_all(
        Batch([Submission("sleep", msgspec.Raw(b"{}"), **fields)] * count, sweep)
    )


def retried(pipeline, *run_ids):
    answers = retry(pipeline.context, pipeline.intake, ANYONE, list(map(pipeline.run, run_ids)))
    return [answers[run_id] for run_id in run_ids]


def test_a_run_waits_for_all_that_it_comes_after_and_then_for_its_time(pipeline):
    first, second = pipeline.submit(), pipeline.submit()
    succeed(pipeline, first)
    last = pipeline.submit(after=(first, second), not_before=pipeline.clock() + 60)
    assert (queued(pipeline, last), pipeline.why(last).text) == (
        [False],
        f"Waiting for run {second} to succeed.",
    )

    succeed(pipeline, second)
    assert (queued(pipeline, last), "not to start before" in pipeline.reason(last)) == ([False], True)

    pipeline.clock.now += 60
    assert queued(pipeline, last) == [True]


def test_a_failure_ends_a_whole_chain_without_waiting_for_the_rest_and_a_retry_mends_it(pipeline):
    slow, broken = pipeline.submit(), pipeline.submit()
    middle = pipeline.submit(after=(slow, broken))
    last = pipeline.submit(after=(middle,))

    fail(pipeline, broken)
    late = pipeline.submit(after=(broken,))
    pipeline.release()

    assert pipeline.stages(middle, last, late) == ["SCHEDULING_FAILED"] * 3
    assert f"after run {broken}, which ended FAILED" in pipeline.run(middle).failure_cause
    (new_broken,), (new_last, new_middle) = retried(pipeline, broken), retried(pipeline, last, middle)
    upstreams = [pipeline.database.read(dependencies.upstreams_of, each) for each in (new_middle, new_last)]
    assert upstreams == [[slow, new_broken], [new_middle]]


def test_an_end_that_races_with_the_submission_is_never_missed(pipeline):
    upstreams = add_rows(pipeline, None, 40)

    with ThreadPoolExecutor(4) as pool:
        work = [
            (pool.submit(add_rows, pipeline, None, 1, after=(each,)), pool.submit(succeed, pipeline, each))
            for each in upstreams
        ]
        while not all(end.done() for _, end in work):
            pipeline.release()

    assert all(queued(pipeline, *(added.result()[0] for added, _ in work)))


def test_the_limit_on_waiting_counts_from_the_release(pipeline):
    pipeline.define(template("hasty", dispatch={"maxWaitSeconds": 10}))
    run_id = pipeline.submit("hasty", not_before=pipeline.clock() + 100)

    pipeline.clock.now += 100
    pipeline.schedule()
    pipeline.release()

    assert (pipeline.run(run_id).stage, pipeline.run(run_id).lane is None) == ("BUFFERED", False)
    pipeline.clock.now += 11
    pipeline.schedule()
    assert pipeline.run(run_id).failure_kind == "max-wait"


def test_a_sweep_lets_in_as_many_as_its_limit_which_can_be_set_later(pipeline):
    ids = add_rows(pipeline, start_sweep(pipeline, None), 6)
    pipeline.schedule()  # The shard takes two.

    start_sweep(pipeline, 3)
    assert queued(pipeline, *ids) == [False, False, True, False, False, False]
    assert "at most 3 at a time" in pipeline.reason(ids[3])

    fail(pipeline, ids[0])
    cancel(pipeline.context, ids[3], "", "", Propagation.BACKGROUND)
    (again,) = retried(pipeline, ids[0])
    assert queued(pipeline, *ids[4:], again) == [True, False, False]
    start_sweep(pipeline, 5)
    assert queued(pipeline, *ids[4:], again) == [True] * 3


def test_two_who_retry_one_run_at_once_get_the_same_retry(pipeline):
    (run_id,) = add_rows(pipeline, start_sweep(pipeline, None), 1)
    assert "Cancel it first" in str(retried(pipeline, run_id)[0])
    fail(pipeline, run_id)
    stale = pipeline.run(run_id)

    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(
            lambda _: retry(pipeline.context, pipeline.intake, ANYONE, [stale])[run_id], range(4)
        )

    assert (set(answers), len(pipeline.all_runs())) == ({pipeline.run(run_id).retried_by}, 2)


@pytest.mark.parametrize(
    ("change", "is_reused"),
    [
        ({"parameters": b'{ "b":"\\u00e6", "a":1.0 }', "tag": "other"}, True),
        ({"parameters": '{"a":1.00000000000000000001,"b":"æ"}'.encode()}, False),
        ({"overrides": b'{"container": {"versionTag": "2"}}'}, False),
        ({"is_fresh": True}, False),
        ({"not_before": 1_800_000_100}, False),
    ],
)
def test_only_the_same_configuration_and_parameters_reuse_a_result(pipeline, change, is_reused):
    pipeline.define(template("memo", dispatch={"memoizeSeconds": 60}))
    same = {"parameters": '{"a":1.0,"b":"æ"}'.encode()}
    succeed(pipeline, first := pipeline.submit("memo", **same))

    assert pipeline.run(pipeline.submit("memo", **same | change)).memo_of == (first if is_reused else None)


def test_a_failure_is_not_reused_and_a_reuse_does_not_prolong_the_period(pipeline):
    pipeline.define(template("memo", dispatch={"memoizeSeconds": 60}))
    fail(pipeline, pipeline.submit("memo"))
    first = pipeline.submit("memo")
    assert pipeline.stages(first) == ["BUFFERED"]
    succeed(pipeline, first)

    pipeline.clock.now += 59
    assert pipeline.history(pipeline.submit("memo"))[-1] == f"It reuses the result of run {first}."
    pipeline.clock.now += 2
    assert pipeline.stages(pipeline.submit("memo")) == ["BUFFERED"]


def test_retention_spares_a_result_that_another_run_needs(pipeline):
    pipeline.define(template("memo", dispatch={"memoizeSeconds": 20 * DAY}))
    original, upstream = pipeline.submit("memo"), add_rows(pipeline, start_sweep(pipeline, None), 1)[0]
    succeed(pipeline, original)
    succeed(pipeline, upstream)
    pipeline.clock.now += 19 * DAY
    reuser, dependent = pipeline.submit("memo"), pipeline.submit(after=(upstream,))

    def results_after(days):
        pipeline.clock.now += days * DAY
        for _ in range(3):
            Retention(pipeline.context).step()
        return len(pipeline.database.read(runs.results_of, [reuser, upstream]))

    assert results_after(12) == 2
    fail(pipeline, dependent)
    assert (results_after(31), pipeline.all_runs(), pipeline.database.read(sweeps.get, "s")) == (0, [], None)


def test_a_chain_is_mended_although_its_start_has_been_retried_since(pipeline):
    dependent = pipeline.submit(after=(first := pipeline.submit(),))
    fail(pipeline, first)
    pipeline.release()
    fail(pipeline, second := retried(pipeline, first)[0])

    new_dependent, third = retried(pipeline, dependent, second)

    assert pipeline.database.read(dependencies.upstreams_of, new_dependent) == [third]
