"""How a pool grows and shrinks, and when its runners exit."""

import pytest
import sqlalchemy as sa

from nexus.access.rights import UNLIMITED, Caller
from nexus.admission.capacity import Cordon
from nexus.admission.pools import EXIT_SECONDS, MAX_FAILURES, RunnerState
from nexus.runs import pooled_outcomes
from nexus.runs.stages import Stage
from nexus.store.queries import pools
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.work import job_results
from nexus.store.transitions.pools import change_pool, change_runner, dismiss
from tests.runners.stepping import MANIFESTS, advance, end_process, new_runners, submit
from tests.support.runners import runners_of


@pytest.fixture(autouse=True)
def manifests(pipeline):
    pipeline.define(*MANIFESTS)


def test_a_pool_grows_with_its_backlog_up_to_the_room_and_drops_what_it_no_longer_needs(pipeline):
    ids = submit(pipeline, "many", 5)
    first, second = new_runners(pipeline)
    assert [each.state for each in runners_of(pipeline)] == ["starting"] * 2 + ["waiting"] * 3
    assert {run.id for run in pipeline.all_runs()} == set(ids)

    assert first.take(5) == ids
    second.take()
    advance(pipeline)

    assert [each.state for each in runners_of(pipeline)] == ["busy", "idle"]


def test_a_run_that_is_taken_while_the_dispatcher_looks_does_not_grow_its_pool(pipeline, monkeypatch):
    ids = submit(pipeline, "many")
    (runner,) = new_runners(pipeline)
    count = pools.backlog

    def count_and_then_take(*arguments):
        backlog = count(*arguments)
        if not runner.held:
            runner.take()
        return backlog

    monkeypatch.setattr(pools, "backlog", count_and_then_take)
    pipeline.clock.now += 1
    pipeline.schedule()

    assert list(runner.held) == ids
    assert [each.id for each in runners_of(pipeline)] == [runner.id]
    assert pipeline.database.read(lambda tx: tx.execute(sa.text("SELECT count(*) FROM runs")).scalar()) == 2


def test_runners_count_against_a_quota_and_spread_over_shards(pipeline):
    pipeline.add_shard("spare", 2)
    submit(pipeline, "many", 5, queue="tight")
    submit(pipeline, "many", 2)

    advance(pipeline)

    placed = sorted((each.run.queue, each.shard) for each in runners_of(pipeline) if each.shard)
    assert [name for name, _ in placed] == ["default", "default", "tight"]
    assert {shard for _, shard in placed} == {"local", "spare"}


def test_two_queues_never_share_a_runner(pipeline):
    ours, theirs = pipeline.submit("one"), pipeline.submit("one", queue="other")

    assert sorted(runner.take(5) for runner in new_runners(pipeline)) == sorted([[ours], [theirs]])


def test_two_callers_never_share_a_runner(pipeline):
    ours, theirs = (pipeline.submit("one", caller=Caller(name, UNLIMITED)) for name in ("token:a", "token:b"))

    assert sorted(runner.take(5) for runner in new_runners(pipeline)) == sorted([[ours], [theirs]])


def test_an_idle_runner_waits_without_polling_and_then_exits(pipeline):
    (run_id,) = submit(pipeline, "one")
    (runner,) = new_runners(pipeline)
    runner.take()

    assert not runner.report(run_id, take=1).exit
    assert runner.answer.may_wait == 60
    pipeline.clock.now += 60
    assert runner.exchange().exit

    end_process(pipeline, runner)
    advance(pipeline)
    assert pipeline.history(runner.id)[-1] == "The runner exits, because it has had nothing to do for 60 s."
    assert pipeline.database.read(pools.all_pools) == {}


def test_a_pool_keeps_its_min_through_a_crash(pipeline):
    (run_id,) = submit(pipeline, "warm")
    (runner,) = new_runners(pipeline)
    runner.take()
    runner.report(run_id, take=1)
    pipeline.clock.now += 61
    assert not runner.exchange().exit

    end_process(pipeline, runner)

    assert len(new_runners(pipeline)) == 1


def test_a_runner_of_another_kind_exits_after_max_runs(pipeline):
    ids = submit(pipeline, "twice", 3)
    (runner,) = new_runners(pipeline)

    assert runner.take(5) == ids[:2]
    assert [runner.report(each, take=5).exit for each in ids[:2]] == [False, True]


@pytest.mark.parametrize("is_draining", [False, True])
def test_a_runner_on_a_cordoned_shard_finishes_its_run_and_takes_no_more(pipeline, is_draining):
    running, waiting = submit(pipeline, "one", 2)
    (runner,) = new_runners(pipeline)
    runner.take()

    pipeline.database.write(shard_queries.set_cordon, "local", Cordon(is_draining))
    reply = runner.report(running, take=1)

    assert (reply.runs, reply.exit) == ([], True)
    advance(pipeline)
    assert pipeline.stages(running, waiting) == [Stage.COMPLETED, Stage.BUFFERED]
    assert "on its way (shard local is " in pipeline.reason(waiting)


def strand_a_runner(pipeline):
    """Leave a runner that has exited on a lost shard, and return the run that still waits in its pool."""
    _, left = submit(pipeline, "one", 2, queue="tight")
    (runner,) = new_runners(pipeline)
    (run_id,) = runner.take()
    pipeline.submit(queue="tight")
    pipeline.context.write(dismiss, {runner.id: "another run is owed its room"})
    assert runner.report(run_id, take=1).exit
    pipeline.add_shard("second", 2)
    pipeline.lose("local")
    pipeline.clock.now += EXIT_SECONDS + 1
    return left


def test_a_pool_that_cannot_start_gives_up_although_a_runner_is_stuck(pipeline):
    left = strand_a_runner(pipeline)
    (runner,) = runners_of(pipeline)
    failure = job_results.encode(pooled_outcomes.pool_cannot_start(runner.run))
    pipeline.context.write(
        change_pool, runner.pool_id, failures=MAX_FAILURES, failed_at=pipeline.clock.now, failure=failure
    )

    pipeline.schedule()

    assert pipeline.run(left).stage.is_final


def test_a_runner_whose_row_cannot_be_read_does_not_keep_other_pools_from_growing(pipeline):
    submit(pipeline, "one")
    (runner,) = new_runners(pipeline)
    pipeline.context.write(change_runner, runner.id, versions="damaged")
    submit(pipeline, "many")

    assert len(new_runners(pipeline)) == 2


def test_a_runner_that_left_on_a_lost_shard_does_not_keep_its_pool_from_growing(pipeline):
    strand_a_runner(pipeline)

    pipeline.schedule()

    assert [each.state for each in runners_of(pipeline)] == [RunnerState.EXITING, RunnerState.WAITING]
