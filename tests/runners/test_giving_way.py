"""When a runner gives its room to another run, and where a new runner stands among the waiting runs."""

import pytest

from nexus.admission.giving_way import TURN_SECONDS
from nexus.admission.lanes import parse_lane
from nexus.admission.pools import RunnerState
from nexus.dispatcher.lane_reader import LaneReader
from nexus.runs.stages import Stage
from nexus.store.queries.fleet import queues
from tests.runners.stepping import MANIFESTS, advance, end_process, new_runners, submit
from tests.support.endings import cancel_run
from tests.support.processes import eventually
from tests.support.runners import runners_of


@pytest.fixture(autouse=True)
def manifests(pipeline):
    pipeline.define(*MANIFESTS)


@pytest.fixture
def busy(pipeline):
    """Return two runners that fill the shard, and whose pool has a backlog."""
    submit(pipeline, "many", 6)
    runners = new_runners(pipeline)
    for runner in runners:
        runner.take()
    advance(pipeline, 3)
    return runners


def dismissed(pipeline):
    return [each.id for each in runners_of(pipeline) if each.state is RunnerState.EXITING]


@pytest.mark.parametrize("claim", [{"queue": "other"}, {"priority": 1}])
@pytest.mark.parametrize("algorithm", ["sleep", "one"])
def test_one_runner_leaves_between_runs_and_its_room_goes_to_the_run_that_is_owed_it(
    pipeline, busy, claim, algorithm
):
    pipeline.submit(algorithm, **claim)
    advance(pipeline), advance(pipeline)
    (leaving,) = (each for each in busy if each.id in dismissed(pipeline))
    (run_id,) = leaving.held

    assert leaving.report(run_id, take=1).exit
    end_process(pipeline, leaving)
    advance(pipeline)

    placed = [run.algorithm for run in pipeline.all_runs() if run.attempt and not run.attempt.runner_id]
    placed += [each.run.algorithm for each in runners_of(pipeline) if each.shard]
    assert sorted(placed) == sorted([algorithm, "many"])
    assert (pipeline.stages(run_id), dismissed(pipeline)) == ([Stage.COMPLETED], [])


def test_no_runner_leaves_for_a_run_that_came_later_or_could_not_start_anyway(pipeline, busy):
    pipeline.database.write(queues.set_paused, "other", True)
    pipeline.submit("sleep"), pipeline.submit("sleep", queue="other")

    advance(pipeline, 2 * TURN_SECONDS)

    assert dismissed(pipeline) == []


def test_queues_with_equal_shares_do_not_take_room_from_each_other(pipeline):
    submit(pipeline, "many", 4), submit(pipeline, "many", 4, queue="other")
    runners = new_runners(pipeline)
    for runner in runners:
        runner.take()

    advance(pipeline, 2 * TURN_SECONDS)

    assert sorted(pipeline.run(each.id).queue for each in runners) == ["default", "other"]
    assert dismissed(pipeline) == []


def test_a_runner_gives_up_its_queues_quota_to_an_urgent_run(pipeline):
    submit(pipeline, "many", 3, queue="tight")
    (runner,) = new_runners(pipeline)
    runner.take()

    pipeline.submit("sleep", queue="tight", priority=1)
    advance(pipeline, 3)

    assert dismissed(pipeline) == [runner.id]


def test_a_new_runner_does_not_wait_behind_jobs_that_are_younger_than_its_pools_next_run(pipeline):
    holder = pipeline.start(queue="tight")
    pipeline.submit("one", queue="tight")
    younger = pipeline.submit(queue="tight")
    pipeline.schedule()
    (runner,) = runners_of(pipeline)
    assert runner.run.seq > pipeline.run(younger).seq

    cancel_run(pipeline, holder)
    eventually(lambda: pipeline.clean_up() or pipeline.advance() or pipeline.run(runner.id).attempt)

    assert pipeline.run(younger).attempt is None


def test_a_new_runner_has_waited_as_long_as_its_pools_next_run(pipeline):
    pipeline.start(queue="tight")
    run_id = pipeline.submit("one", queue="tight")
    pipeline.clock.now += 100
    pipeline.schedule()
    (runner,) = runners_of(pipeline)
    lane = parse_lane(runner.run.lane)

    (entry,) = LaneReader(pipeline.context).open([lane])[lane]

    assert entry.since == pipeline.run(run_id).received_at == runner.run.received_at - 100
