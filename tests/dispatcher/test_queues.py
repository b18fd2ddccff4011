import asyncio

import pytest

from nexus.errors import InvalidRequest
from nexus.runs.stages import Propagation
from nexus.service.cancel import cancel
from nexus.store.queries.fleet import queues
from nexus.store.transitions import edit
from tests.support.manifests import asking, queue, template
from tests.support.processes import eventually

SLEEP = "exec sleep 600"


def placed(pipeline):
    return [run for run in reversed(pipeline.all_runs()) if run.attempt and not run.stage.is_final]


def end(pipeline, *run_ids):
    """Cancel the runs, and wait until their slots are free."""
    for run_id in run_ids:
        cancel(pipeline.context, run_id, "test", "", Propagation.ORPHAN)

    def are_gone():
        pipeline.clock.now += 1
        pipeline.clean_up()
        return all(pipeline.run(run_id).attempt.state == "REMOVED" for run_id in run_ids)

    eventually(are_gone)


def flood(pipeline, count, **fields):
    async def submit_all():
        run_ids = []
        for start in range(0, count, 500):
            run_ids += await asyncio.gather(
                *(pipeline.submitting(**fields) for _ in range(min(500, count - start)))
            )
        return run_ids

    return asyncio.run(submit_all())


def test_behind_a_flood_of_ten_thousand_another_queues_run_takes_the_next_free_slot(pipeline):
    pipeline.define(queue("flood"), queue("other"))
    flooded = flood(pipeline, 10_000, queue="flood")
    pipeline.schedule()
    late = pipeline.submit(queue="other")
    pipeline.schedule()
    assert pipeline.run(late).attempt is None
    assert pipeline.why(flooded[-1]).text.startswith("9,998th in queue flood; shard local has no free slot")

    end(pipeline, flooded[0])
    pipeline.schedule()

    assert [bool(pipeline.run(each).attempt) for each in (late, flooded[2])] == [True, False]


def test_queues_of_weights_1_2_and_4_get_those_shares_of_two_slots(pipeline):
    weights = {"a": 1, "b": 2, "c": 4}
    pipeline.define(*(queue(name, weight=weight) for name, weight in weights.items()))
    waiting = {name: flood(pipeline, 100, queue=name) for name in weights}
    starts, running = dict.fromkeys(weights, 0), []

    while sum(starts.values()) < 140:
        pipeline.schedule()
        for name in weights:
            while pipeline.run(waiting[name][starts[name]]).attempt:
                running.append(waiting[name][starts[name]])
                starts[name] += 1
        end(pipeline, running.pop(0))

    assert starts == pytest.approx({"a": 20, "b": 40, "c": 80}, rel=0.05)


def test_a_quota_is_held_until_the_job_ends_and_the_reason_gives_the_numbers(pipeline):
    pipeline.define(queue("q", quota={"cpu": 3}), template("two", SLEEP, computeResources=asking(2)))
    first, second = pipeline.start("two", queue="q"), pipeline.start("two", queue="q")

    assert (
        pipeline.reason(second)
        == "Waiting: queue q has 1 CPU left of its quota of 3 CPUs, and the run asks for 2 CPUs."
    )
    end(pipeline, first)
    pipeline.schedule()
    assert pipeline.run(second).attempt


def test_a_run_that_could_never_fit_its_quota_is_refused_with_the_numbers(pipeline):
    pipeline.define(queue("q", quota={"nvidia.com/gpu": 2}), template("big", computeResources=asking(gpus=4)))

    with pytest.raises(InvalidRequest, match="asks for 4 GPUs, and the whole quota of queue q is 2 GPUs"):
        pipeline.submit("big", queue="q")
    assert pipeline.all_runs() == []


def test_a_run_that_may_fall_back_is_refused_only_if_it_fits_neither_quota(pipeline):
    pipeline.define(
        queue("q", quota={"kubernetes.io/mid-cpu": 50, "cpu": 4}),
        *(
            template(f"of-{cpus}", computeResources=asking(cpus), dispatch={"tier": "mid", "fallback": True})
            for cpus in (4, 5)
        ),
    )

    assert pipeline.run(pipeline.start("of-4", queue="q")).attempt.constraints.has_fallen_back
    with pytest.raises(InvalidRequest, match="could never start"):
        pipeline.start("of-5", queue="q")


@pytest.mark.parametrize("limits", [{}, {"maxRunning": 2}, {"quota": {"cpu": 2}}])
def test_as_many_parents_as_there_is_room_for_all_get_their_children_started(pipeline, limits):
    pipeline.define(queue("q", **limits), template("one", SLEEP, computeResources=asking(1)))
    parents = [pipeline.start("one", queue="q") for _ in range(2)]
    peer = pipeline.submit("one", queue="q", priority=9)

    children = [pipeline.start("one", parent_id=parent) for parent in parents]

    assert [run.id for run in placed(pipeline)] == [*parents, *children]
    assert (pipeline.run(children[0]).queue, pipeline.run(peer).attempt) == ("q", None)


def test_the_request_names_the_queue_and_priority_before_the_template_does(pipeline):
    pipeline.define(queue("a"), queue("b"), template("own", dispatch={"queue": "a", "priority": 5}))

    found = [pipeline.run(pipeline.submit("own", **fields)) for fields in ({}, {"queue": "b", "priority": 0})]

    assert [(run.queue, run.priority) for run in found] == [("a", 5), ("b", 0)]
    with pytest.raises(InvalidRequest, match=r"There is no queue 'bb'\. Did you mean 'b'"):
        pipeline.submit("own", queue="bb")


def test_a_reprioritised_run_goes_first(pipeline):
    *_, last = flood(pipeline, 30)

    assert pipeline.database.write(edit.reprioritise, last, 1)
    assert pipeline.why(last).position == 1
    pipeline.schedule()

    assert pipeline.run(last).attempt
    assert not pipeline.database.write(edit.reprioritise, last, 2)


def test_a_pause_outlasts_an_edit_of_the_queue(pipeline):
    pipeline.define(queue("q"))
    pipeline.database.write(queues.set_paused, "q", True)
    pipeline.define(queue("q", weight=2))

    assert pipeline.reason(pipeline.start(queue="q")) == "Waiting: queue q is paused."


@pytest.mark.parametrize(
    "broken",
    [
        queue("q", weight=-1),
        queue("Q!"),
        queue("q") | {"kind": "Qeue"},
        queue("q") | {"spec": None, "maxRunning": 1},
        queue("q", quota={"requests.nvidia.com/gpu": 1}),
        queue("q", quota={"nvidia.com/GPU": 1}),
        queue("q", quota={"kubernetes.io/mid-cpu": "500m"}),
    ],
)
def test_a_queue_whose_manifest_breaks_stays_as_it_was(pipeline, broken):
    pipeline.define(queue("q", maxRunning=1))
    pipeline.define(broken)

    pipeline.start(queue="q")

    assert pipeline.reason(pipeline.start(queue="q")) == "Waiting: queue q is at its maxRunning of 1."


def test_a_deleted_queue_takes_no_more_runs_and_serves_those_that_it_has(pipeline):
    pipeline.define(queue("q", maxRunning=1))
    accepted = flood(pipeline, 2, queue="q")
    pipeline.define()

    with pytest.raises(InvalidRequest, match="There is no queue 'q'"):
        pipeline.submit(queue="q")
    pipeline.schedule()
    assert [run.id for run in placed(pipeline)] == accepted[:1]


def test_a_run_that_has_not_started_within_its_limit_ends_with_what_it_waited_for(pipeline):
    pipeline.define(template("impatient", SLEEP, dispatch={"maxWaitSeconds": 30}))
    running = pipeline.start("impatient")
    eventually(lambda: pipeline.supervise() or pipeline.run(running).attempt.started_at)
    unlaunched, queued = flood(pipeline, 2, algorithm="impatient")
    pipeline.clock.now += 29
    pipeline.schedule()
    assert pipeline.stages(unlaunched, queued) == ["BUFFERED"] * 2

    pipeline.clock.now += 2
    pipeline.schedule()

    assert pipeline.stages(running, unlaunched, queued) == ["RUNNING", *["SCHEDULING_FAILED"] * 2]
    assert "maxWaitSeconds of 30" in pipeline.run(queued).failure_cause
    assert "no free slot" in pipeline.run(queued).failure_details
    assert pipeline.run(unlaunched).attempt.state == "STOPPING"


def test_the_estimate_appears_once_the_queue_has_been_seen_to_move(pipeline):
    backlog = flood(pipeline, 20)
    pipeline.schedule()
    assert pipeline.why(backlog[-1]).seconds_to_start is None

    for run_id in backlog[:6]:
        pipeline.clock.now += 19
        end(pipeline, run_id)
        pipeline.schedule()

    answer = pipeline.why(backlog[-1])
    assert answer.text.startswith("12th in queue default; ")
    assert answer.text.endswith("; likely start in about 4 min.")
    pipeline.database.write(queues.set_paused, "default", True)
    assert pipeline.why(backlog[-1]).seconds_to_start is None


def test_a_run_is_found_behind_any_number_of_nearly_equal_ones_that_cannot_start(pipeline):
    def sized(cpu):
        return {
            "queue": "q",
            "overrides": b'{"computeResources": {"limits": {"cpu": "%s"}, "requests": {"cpu": "%s"}}}'
            % (cpu, cpu),
        }

    pipeline.define(queue("q"))
    too_large, fitting = flood(pipeline, 1200, **sized(b"8100m")), pipeline.submit(**sized(b"8000m"))
    assert pipeline.run(too_large[0]).lane == pipeline.run(fitting).lane
    pipeline.define(queue("q", quota={"cpu": 8}))

    for _ in range(4):
        pipeline.schedule()
        pipeline.clock.now += 1

    assert [run.id for run in placed(pipeline)] == [fitting]
