import io

import pytest

from nexus.admission.capacity import Cordon
from nexus.dispatcher.schedule import Scheduler
from nexus.errors import Forbidden
from nexus.runs.jobs import Reason
from nexus.runs.records import AttemptId, RetryBudget
from nexus.service.attempts.reports import receive_result
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.work import moves
from nexus.store.transitions.attempts import observe
from tests.support.manifests import asking, template
from tests.support.processes import eventually

GRACE = 60
RELAUNCH = {"onLostShard": "relaunch", "lostShardGraceSeconds": GRACE}


@pytest.fixture
def running(pipeline):
    """Return a function that starts a run on the shard `local`, and adds `spare` for it to move to."""
    pipeline.define(template("mobile", "exec sleep 600", deadline=1000, retries=3, dispatch=RELAUNCH))

    def start(algorithm="mobile"):
        run_id = pipeline.start(algorithm)
        eventually(lambda: pipeline.supervise() or pipeline.run(run_id).attempt.started_at)
        pipeline.add_shard("spare", 2)
        return run_id

    return start


def later(pipeline, seconds):
    pipeline.clock.now += seconds
    pipeline.schedule()


def where(pipeline, run_id):
    attempt = pipeline.run(run_id).attempt
    return attempt.shard, attempt.id.number


def report(pipeline, run_id, number):
    return receive_result(pipeline.context, AttemptId(run_id, number), io.BytesIO(b"1"), 1, "text/plain")


def test_blips_move_nothing_even_if_they_add_up_to_the_grace(pipeline, running):
    run_id = running()

    for _ in range(3):
        pipeline.lose("local")
        later(pipeline, GRACE - 1)
        pipeline.supervise()
        later(pipeline, 2)

    assert where(pipeline, run_id) == ("local", 1)


def test_a_shard_lost_across_a_restart_causes_one_move_and_is_cleared_when_it_is_back(pipeline, running):
    run_id = running()
    pipeline.clock.now += 100
    pipeline.lose("local")
    later(pipeline, GRACE - 1)
    pipeline.scheduler = Scheduler(pipeline.context)
    later(pipeline, GRACE - 1)
    assert where(pipeline, run_id) == ("local", 1)

    for _ in range(3):
        later(pipeline, GRACE)
        pipeline.advance("spare")
        pipeline.scheduler = Scheduler(pipeline.context)

    assert where(pipeline, run_id) == ("spare", 2)
    assert pipeline.run(run_id).retry_budget == RetryBudget(retries=3, seconds=900)
    with pytest.raises(Forbidden):
        report(pipeline, run_id, 1)
    pipeline.supervise()
    eventually(lambda: later(pipeline, 1) or pipeline.clean_up() or not pipeline.job(run_id))
    pipeline.supervise()
    assert (pipeline.stages(run_id), report(pipeline, run_id, 2)) == (["RUNNING"], True)


def test_by_default_a_started_run_waits_for_its_shard(pipeline, running):
    run_id = running("sleep")
    pipeline.lose("local")

    later(pipeline, 86_400)

    assert where(pipeline, run_id) == ("local", 1)
    assert pipeline.reason(run_id) == "Waiting for news: shard local is unreachable (no answer)."


def test_a_run_is_not_given_up_on_while_it_has_nowhere_to_go(pipeline, running):
    run_id = running()
    pipeline.database.write(shard_queries.set_cordon, "spare", Cordon())
    pipeline.lose("local")

    later(pipeline, 10 * GRACE)

    assert report(pipeline, run_id, 1)


def test_a_run_that_was_not_launched_moves_at_once_and_ahead_of_the_queue(pipeline):
    run_id = pipeline.submit()
    pipeline.schedule()
    pipeline.add_shard("spare", 1)
    pipeline.lose("local")
    behind = pipeline.submit(priority=9)

    later(pipeline, 1)

    assert (where(pipeline, run_id), pipeline.run(behind).attempt) == (("spare", 2), None)
    assert pipeline.run(run_id).retry_budget is None
    assert pipeline.history(run_id)[-2:] == [
        "Attempt 1 was withdrawn: shard local is unreachable, and it had not started there.",
        "Assigned to shard spare.",
    ]


def test_a_process_that_asks_for_its_payload_as_it_is_being_moved_stays(pipeline, monkeypatch):
    run_id, in_difficulty = pipeline.submit(), moves.in_difficulty
    pipeline.schedule()
    pipeline.add_shard("spare", 1)
    pipeline.lose("local")

    def ask_just_after(*arguments):
        found = in_difficulty(*arguments)
        assert found
        assert pipeline.context.writer.write(observe.SIGN_OF_LIFE, AttemptId(run_id, 1))
        return found

    monkeypatch.setattr(moves, "in_difficulty", ask_just_after)
    later(pipeline, 1)

    assert where(pipeline, run_id) == ("local", 1)


@pytest.mark.parametrize(("has_asked", "number"), [(False, 2), (True, 1)])
def test_a_pinned_run_whose_next_pod_has_no_room_is_placed_again_unless_that_has_asked_for_its_payload(
    pipeline, running, has_asked, number
):
    limits = {"deadline": 1000, "retries": 3, "computeResources": asking()}
    pipeline.define(template("pinned", "exec sleep 600", dispatch={"exclusiveCpus": 1}, **limits))
    run_id = running("pinned")
    pipeline.database.write(observe.set_notes, {AttemptId(run_id, 1): ("No node.", Reason.UNSCHEDULABLE)})
    if has_asked:
        pipeline.context.writer.write(observe.SIGN_OF_LIFE, AttemptId(run_id, 1))

    later(pipeline, 100)
    later(pipeline, 1)

    assert where(pipeline, run_id)[1] == number
    assert pipeline.run(run_id).retry_budget == (None if has_asked else RetryBudget(retries=3, seconds=900))


def test_a_drain_sends_back_what_has_not_started_and_lets_the_rest_finish(pipeline):
    started = pipeline.start()
    eventually(lambda: pipeline.supervise() or pipeline.run(started).attempt.started_at)
    assigned = pipeline.submit()
    pipeline.schedule()

    pipeline.database.write(shard_queries.set_cordon, "local", Cordon(is_draining=True, reason="upgrade"))
    later(pipeline, 1)

    assert pipeline.reason(assigned) == "Waiting: shard local is being drained (upgrade)."
    assert pipeline.reason(started) == "Running on shard local."
    pipeline.database.write(shard_queries.set_cordon, "local", None)
    later(pipeline, 1)
    assert where(pipeline, assigned) == ("local", 2)
