"""How a runner takes runs and reports them, and what becomes of the runs when it does not."""

import pytest

from nexus.admission.pools import OBEY_SECONDS, SILENCE_SECONDS
from nexus.errors import Conflict, Forbidden
from nexus.runs.exchange import LogText, RunReport
from nexus.runs.pooled_outcomes import MAX_RUNNER_DEATHS
from nexus.runs.stages import Stage
from nexus.service.reading.logs import Follower
from nexus.store.queries import runs
from nexus.store.queries.fleet import members, queues
from nexus.store.transitions.restore import hold_unfinished
from nexus.templates import memory
from tests.runners.stepping import MANIFESTS, advance, end_process, new_runners, submit
from tests.support.endings import cancel_run
from tests.support.runners import runners_of


@pytest.fixture(autouse=True)
def manifests(pipeline):
    pipeline.define(*MANIFESTS)


def test_runs_are_taken_by_priority_and_the_last_few_are_shared(pipeline):
    ids = submit(pipeline, "many", 7)
    urgent = pipeline.submit("many", priority=5)
    first, second = new_runners(pipeline)
    second.take(0)
    first.take(0)

    assert first.take(10) == [urgent, *ids[:3]]
    assert second.take(10) == ids[3:5]


def test_a_lost_reply_loses_no_run_and_a_late_request_takes_none_back(pipeline):
    ids = submit(pipeline, "one", 3)
    (runner,) = new_runners(pipeline)
    runner.take(3)
    runner.held.clear()

    assert runner.take(3) == ids
    with pytest.raises(Conflict, match="sequence 1 is below 2"):
        runner.exchange(sequence=1, holding=[])
    assert [pipeline.run(each).attempt.state for each in ids] == ["LEASED"] * 3


def test_a_report_counts_only_for_the_attempt_that_this_runner_holds(pipeline):
    ours, theirs = submit(pipeline, "many", 2)
    first, second = new_runners(pipeline)
    first.take(), second.take()

    first.exchange(0, [RunReport(theirs, 1, "1"), RunReport(ours, 2, "1"), RunReport("\0", 1, "x" * 40_000)])

    assert not any(stage.is_final for stage in pipeline.stages(ours, theirs))


def test_only_the_first_run_that_a_runner_holds_is_running(pipeline):
    ids = submit(pipeline, "one", 3)
    (runner,) = new_runners(pipeline)
    runner.take(3)

    runner.report(ids[0])

    assert pipeline.stages(*ids) == [Stage.COMPLETED, Stage.RUNNING, Stage.BUFFERED]
    assert pipeline.reason(ids[2]).startswith("It is next in line on runner")


def test_output_that_is_sent_again_is_stored_once(pipeline):
    (run_id,) = submit(pipeline, "one")
    (runner,) = new_runners(pipeline)
    runner.take()
    texts = [LogText(run_id, 1, "é one\n"), LogText(run_id, 1, "two\n", 6), LogText(run_id, 1, "end", 10)]

    for count in (1, 2, 3, 3):
        runner.exchange(0, logs=texts[:count])

    assert "".join(text for _, text in Follower(pipeline.context, run_id, None).read()) == "é one\ntwo\nend"


def test_a_large_result_in_a_report_goes_to_the_object_store(pipeline):
    (run_id,) = submit(pipeline, "one")
    (runner,) = new_runners(pipeline)
    runner.take()

    runner.report(run_id, result="x" * 40_000, content_type="text/plain")

    assert pipeline.database.read(runs.result, run_id).key == pipeline.objects()[0]
    assert pipeline.run(run_id).attempt.state == "REMOVED"


def test_a_transient_code_is_retried_after_a_pause_until_the_deadline(pipeline):
    (run_id,) = submit(pipeline, "patient")
    (runner,) = new_runners(pipeline)

    while runner.take():
        runner.report(run_id, "busy", exit_code=75)
        assert runner.take() == []
        assert pipeline.reason(run_id) in (
            None,
            "Its last attempt failed, and it is tried again after a pause.",
        )
        pipeline.clock.now += 10
        pipeline.release()

    run = pipeline.run(run_id)
    assert (run.stage, run.attempt.id.number, run.failure_cause) == (Stage.FAILED, 3, "busy")


def test_a_run_that_runs_out_of_memory_moves_to_a_pool_with_more(pipeline):
    (run_id,) = submit(pipeline, "grows")
    for size in (100, 200):
        (runner,) = new_runners(pipeline)
        assert (
            memory.limit_of(pipeline.context.configuration(pipeline.run(runner.id).configuration_id).spec)
            == size << 20
        )
        runner.take()
        runner.report(run_id, "It ran out of memory.", kind="out-of-memory")
        pipeline.clock.now += 10
        pipeline.release()

    assert pipeline.run(run_id).failure_kind == "out-of-memory"


def test_after_a_runners_death_its_runs_go_alone_and_only_the_one_at_fault_fails(pipeline):
    deadly, *others = submit(pipeline, "one", 3)
    (runner,) = new_runners(pipeline)
    runner.take(3)

    for _ in range(MAX_RUNNER_DEATHS):
        end_process(pipeline, runner)
        (runner,) = new_runners(pipeline)
        assert (runner.take(3), runner.take(3)) == ([deadly], [])
    end_process(pipeline, runner)
    (successor,) = new_runners(pipeline)

    assert pipeline.run(deadly).failure_kind == "runner-lost"
    assert successor.take(3) == others[:1]
    with pytest.raises(Forbidden):
        runner.report(deadly)


def test_a_runner_that_ignores_a_cancel_is_stopped_and_its_other_runs_lose_nothing(pipeline):
    cancelled, other = submit(pipeline, "one", 2)
    (runner,) = new_runners(pipeline)
    runner.take(2)

    cancel_run(pipeline, cancelled)
    assert runner.id in pipeline.notifier.woken
    advance(pipeline, OBEY_SECONDS + 1)

    assert new_runners(pipeline)[0].take(2) == [other]
    assert pipeline.run(cancelled).attempt.state == "REMOVED"


def test_a_silent_runner_is_stopped_after_its_runs_deadline_but_not_while_no_server_is_up(pipeline):
    (run_id,) = submit(pipeline, "one")
    (runner,) = new_runners(pipeline)
    runner.take()
    profile = members.Profile(members.Role.WORKER, (), "nexus", None, None, ())
    pipeline.database.write(members.enrol, "worker", profile, 600)

    advance(pipeline, 600 + SILENCE_SECONDS)
    assert pipeline.stages(run_id, runner.id) == [Stage.RUNNING] * 2
    advance(pipeline, 160)

    assert pipeline.stages(run_id, runner.id) == [Stage.DEADLINE_EXCEEDED, Stage.FAILED]


def test_a_paused_queue_gives_its_runners_nothing(pipeline):
    (run_id,) = submit(pipeline, "one")
    (runner,) = new_runners(pipeline)

    pipeline.database.write(queues.set_paused, "default", True)

    assert runner.take() == []
    assert pipeline.reason(run_id) == "Waiting: queue default is paused."


def test_max_wait_ends_a_run_that_no_runner_took(pipeline):
    (run_id,) = submit(pipeline, "hasty")
    (runner,) = new_runners(pipeline)

    advance(pipeline, 11)

    assert pipeline.stages(run_id, runner.id) == [Stage.SCHEDULING_FAILED, Stage.RUNNING]


def test_a_restore_stops_the_runners_and_holds_what_they_held(pipeline):
    (run_id,) = submit(pipeline, "one")
    (runner,) = new_runners(pipeline)
    runner.take()

    pipeline.database.write(hold_unfinished, None)
    advance(pipeline), advance(pipeline)

    run = pipeline.run(run_id)
    assert (bool(run.restored_at), run.lane, runners_of(pipeline)) == (True, None, [])
