import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from nexus.errors import Forbidden, InvalidRequest
from nexus.runs import outcomes
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation
from nexus.service.attempts.reports import receive_outcome
from nexus.store.queries.work import launches, removals
from nexus.store.transitions.attempts import observe
from tests.support.endings import cancel_run

SUCCESS, ERROR = outcomes.reported("", "", ""), outcomes.reported("", "boom", "")


def report(pipeline, run_id, outcome):
    receive_outcome(pipeline.context, pipeline.run(run_id), outcome, None)


def family(pipeline):
    root = pipeline.start()
    child = pipeline.submit(parent_id=root)
    return root, child, pipeline.submit(parent_id=child)


@pytest.mark.parametrize(
    ("policy", "descendants"),
    [("Background", "CANCELLED"), ("Foreground", "CANCELLED"), ("Orphan", "BUFFERED")],
)
def test_a_cancel_cascades_unless_it_orphans(pipeline, policy, descendants):
    root, child, grandchild = family(pipeline)

    cancel_run(pipeline, root, Propagation(policy))

    assert pipeline.stages(root, child, grandchild) == ["CANCELLED", descendants, descendants]
    assert [removal.propagation for removal in pipeline.database.read(removals.due, "local", 9)] == [policy]


@pytest.mark.parametrize(("outcome", "descendants"), [(ERROR, "CANCELLED"), (SUCCESS, "BUFFERED")])
def test_a_failure_cascades_and_a_success_does_not(pipeline, outcome, descendants):
    root, *others = family(pipeline)

    report(pipeline, root, outcome)

    assert pipeline.stages(*others) == [descendants] * 2


def test_a_cascade_passes_through_a_finished_child_and_closes_the_whole_tree(pipeline):
    root, child, grandchild = family(pipeline)
    report(pipeline, child, SUCCESS)
    latecomer = pipeline.submit(parent_id=child)

    cancel_run(pipeline, root)

    assert pipeline.stages(child, grandchild, latecomer) == ["COMPLETED", "CANCELLED", "CANCELLED"]
    assert root in pipeline.run(grandchild).failure_cause
    with pytest.raises(InvalidRequest, match="takes no more children"):
        pipeline.submit(parent_id=child)


def test_the_first_final_stage_wins(pipeline):
    root, child, _ = family(pipeline)
    report(pipeline, root, SUCCESS)

    cancel_run(pipeline, root)
    report(pipeline, root, ERROR)

    assert pipeline.stages(root, child) == ["COMPLETED", "BUFFERED"]


def test_no_child_slips_past_a_concurrent_cancel(pipeline):
    for _ in range(10):
        root, has_children = pipeline.submit(), threading.Event()

        def spawn(parent=root, has_children=has_children):
            with suppress(InvalidRequest):
                for _ in range(500):
                    parent = pipeline.submit(parent_id=parent)
                    has_children.set()

        with ThreadPoolExecutor(1) as pool:
            spawning = pool.submit(spawn)
            has_children.wait(10)
            cancel_run(pipeline, root)
            spawning.result()

    assert {run.stage for run in pipeline.all_runs()} == {"CANCELLED"}


def test_parents_in_every_slot_lend_them_to_children_and_not_to_other_parents(pipeline):
    first, second, third = (pipeline.submit() for _ in range(3))
    pipeline.advance()

    child = pipeline.submit(parent_id=first)
    spawned = [pipeline.submit(spawner=AttemptId(second, 1)) for _ in range(2)]
    pipeline.advance()

    assert pipeline.stages(third, child, *spawned) == ["BUFFERED", "RUNNING", "RUNNING", "BUFFERED"]


def test_a_spawned_run_inherits_priority_but_no_cancel(pipeline):
    root = pipeline.start(priority=7)
    spawned = pipeline.submit(spawner=AttemptId(root, 1))

    cancel_run(pipeline, root)

    run = pipeline.run(spawned)
    assert (run.stage, run.priority, run.spawned_by) == ("BUFFERED", 7, root)
    with pytest.raises(Forbidden, match="has ended"):
        pipeline.submit(spawner=AttemptId(root, 1))


@pytest.mark.parametrize("seconds", [1, 30], ids=["the create has failed", "it can no longer be under way"])
def test_a_parents_job_stays_while_a_child_that_names_it_is_being_created(pipeline, seconds):
    root = pipeline.start()
    pipeline.submit(parent_id=root)
    pipeline.schedule()
    (launch,) = pipeline.database.read(launches.due, "local", 10)
    assert launch.owner.uid == pipeline.job(root).uid

    cancel_run(pipeline, root, Propagation.ORPHAN)
    pipeline.clean_up()
    assert pipeline.job(root)
    if seconds == 1:
        pipeline.database.write(observe.postpone_launches, {launch.attempt: ("try later", 2)})
    pipeline.clock.now += seconds
    pipeline.clean_up()

    assert pipeline.job(root) is None
    pipeline.clock.now += 1
    assert pipeline.database.read(launches.due, "local", 10)[0].owner is None
