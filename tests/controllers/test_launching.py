import io

import msgspec
import pytest

from nexus.controllers import launch as launch_stage
from nexus.controllers.commit import commit
from nexus.controllers.late_submission import wake_for_due_work
from nexus.dispatcher.schedule import Scheduler
from nexus.errors import Forbidden
from nexus.runs import outcomes
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation
from nexus.runtime.context import Controller
from nexus.service.attempts.reports import receive_outcome, receive_result
from nexus.shards.protocol import ShardUnavailable, WatchUpdate
from nexus.store.queries import runs, waiting
from nexus.store.queries.fleet import leases
from nexus.store.queries.work import launches
from tests.support.endings import cancel_run


def next_launch(pipeline):
    pipeline.schedule()
    (launch,) = pipeline.database.read(launches.due, "local", 10)
    return launch


def create(pipeline, launch):
    return launch_stage._create(pipeline.context, pipeline.shard, launch)


def test_a_job_stays_for_a_while_after_its_outcome_is_stored(pipeline):
    run_id = pipeline.start("pass")
    pipeline.await_job_end(run_id)
    pipeline.supervise()

    assert pipeline.stages(run_id) == ["COMPLETED"]
    assert pipeline.notifier.finished == [run_id]
    assert pipeline.history(run_id)[:4] == [
        "Accepted.", "Assigned to shard local.", "Its Job was created.", "The algorithm started.",
    ]  # fmt: skip
    pipeline.clock.now += 299
    pipeline.clean_up()
    assert pipeline.job(run_id)
    pipeline.clock.now += 1
    pipeline.clean_up()
    assert (pipeline.job(run_id), pipeline.run(run_id).attempt.state) == (None, "REMOVED")


def test_output_that_a_database_could_not_store_does_not_stop_supervision(pipeline):
    run_id = pipeline.start("fail")
    pipeline.await_job_end(run_id)

    pipeline.supervise()

    assert pipeline.run(run_id).failure_details.endswith("\nab")


def test_runs_beyond_the_slots_wait_and_start_by_priority(pipeline):
    ids = [pipeline.submit(priority=priority) for priority in (0, 0, 5, 0)]
    pipeline.advance()
    assert pipeline.stages(*ids) == ["RUNNING", "BUFFERED", "RUNNING", "BUFFERED"]

    cancel_run(pipeline, ids[0])
    pipeline.advance()
    assert pipeline.stages(ids[1]) == ["BUFFERED"], "the slot is taken until the process is gone"
    pipeline.clean_up()
    pipeline.advance()
    assert pipeline.stages(*ids) == ["CANCELLED", "RUNNING", "RUNNING", "BUFFERED"]


def test_a_dispatcher_that_lost_its_lease_mid_round_assigns_nothing(pipeline, monkeypatch):
    def take_lease(holder):
        return pipeline.database.write(leases.take, leases.DISPATCHER, holder, 15)

    run_id, head, taken = pipeline.submit(), waiting.first_pages, []
    ours = take_lease("us")
    assert take_lease("rival") is None

    def stall_while_the_rival_takes_over(*arguments):
        monkeypatch.setattr(waiting, "first_pages", head)
        pipeline.clock.now += 15
        taken.append(take_lease("rival"))
        pipeline.clock.now -= 15  # Our own clock has not moved, as after a suspend.
        return head(*arguments)

    monkeypatch.setattr(waiting, "first_pages", stall_while_the_rival_takes_over)
    with pytest.raises(leases.LeaseLost):
        Scheduler(pipeline.context.under(ours)).step()
    assert pipeline.run(run_id).attempt is None

    Scheduler(pipeline.context.under(*taken)).step()
    assert pipeline.run(run_id).attempt


def test_the_job_of_a_launcher_that_died_is_adopted(pipeline):
    run_id = pipeline.submit()
    uid = create(pipeline, next_launch(pipeline))

    pipeline.launch()

    assert (pipeline.stages(run_id), pipeline.run(run_id).attempt.job_uid) == (["RUNNING"], uid)


def test_a_launcher_that_was_taken_over_records_nothing_and_launches_no_more(pipeline):
    stale = pipeline.context.under(leases.Lease("shard local", 1))
    run_id, launch = pipeline.submit(), next_launch(pipeline)
    pipeline.database.write(leases.take, "shard local", "us", 15)

    with pytest.raises(leases.LeaseLost):
        commit(stale, pipeline.shard, {launch.attempt: "some-uid"}, {})
    with pytest.raises(leases.LeaseLost):
        launch_stage.launch(stale, pipeline.shard, None)

    assert (pipeline.run(run_id).attempt.job_uid, pipeline.job(run_id)) == (None, None)


def test_a_launcher_that_has_stalled_begins_no_create(pipeline):
    run_id, launch = pipeline.submit(), next_launch(pipeline)
    pipeline.clock.now += launches.LAUNCH_SECONDS - launch_stage.CALL_SECONDS + 1

    assert (type(create(pipeline, launch)), pipeline.job(run_id)) == (ShardUnavailable, None)


def test_late_submission_wakes_only_the_controllers_that_have_work(pipeline):
    def woken():
        pipeline.notifier.notifications.clear()
        wake_for_due_work(pipeline.context, ["local", "spare"])
        return set(pipeline.notifier.notifications)

    run_id = pipeline.submit()
    pipeline.schedule()
    pipeline.add_shard("spare", 1)
    assert woken() == {(Controller.LAUNCH, "local")}
    pipeline.launch()
    assert woken() == {(Controller.LOGS, "local")}
    cancel_run(pipeline, run_id)
    assert woken() == {(Controller.LOGS, "local"), (Controller.CLEAN_UP, "local")}
    pipeline.clean_up()
    pipeline.log(run_id)
    assert woken() == set()


def test_a_create_whose_reply_is_lost_is_repeated_and_adopts_its_job(pipeline, monkeypatch):
    real_create, uids = pipeline.shard.create, []

    def lose_first_reply(*arguments):
        uids.append(real_create(*arguments))
        if len(uids) == 1:
            raise ShardUnavailable("connection reset")
        return uids[-1]

    monkeypatch.setattr(pipeline.shard, "create", lose_first_reply)
    run_id = pipeline.submit()
    pipeline.schedule()
    pipeline.launch()
    pipeline.launch()
    assert (len(uids), pipeline.run(run_id).attempt.note) == (1, "connection reset")
    pipeline.clock.now += 1
    pipeline.launch()

    assert uids == [pipeline.run(run_id).attempt.job_uid] * 2


@pytest.mark.parametrize("is_launcher_alive", [True, False])
def test_a_cancel_survives_a_late_create_and_the_late_job_is_removed(
    pipeline, monkeypatch, is_launcher_alive
):
    run_id, launch, real_create = pipeline.submit(), next_launch(pipeline), pipeline.shard.create

    def cancel_and_create(*arguments):
        cancel_run(pipeline, run_id)
        pipeline.clean_up()
        return real_create(*arguments)

    monkeypatch.setattr(pipeline.shard, "create", cancel_and_create)
    if is_launcher_alive:
        pipeline.launch()
    else:
        assert create(pipeline, launch) == pipeline.job(run_id).uid
        pipeline.supervise()

    assert (pipeline.stages(run_id), pipeline.job(run_id)) == (["CANCELLED"], None)


def test_a_run_that_finished_before_its_launch_gets_no_job(pipeline):
    run_id = pipeline.submit()
    pipeline.schedule()
    receive_outcome(pipeline.context, pipeline.run(run_id), outcomes.reported("uri", "", ""), None)

    pipeline.launch()

    assert (pipeline.job(run_id), pipeline.run(run_id).attempt.state) == (None, "ENDED")


def test_a_process_that_hangs_after_its_report_is_named_and_can_be_stopped(pipeline):
    hanging, _, behind = (pipeline.start() for _ in range(3))
    receive_outcome(pipeline.context, pipeline.run(hanging), outcomes.reported("uri", "", ""), None)
    assert f"{hanging} has finished" in pipeline.reason(behind)

    cancel_run(pipeline, hanging)
    pipeline.clean_up()
    pipeline.advance()

    assert (pipeline.stages(hanging, behind), pipeline.job(hanging)) == (["COMPLETED", "RUNNING"], None)


def test_a_job_newer_than_a_listing_is_not_taken_for_vanished(pipeline):
    run_id = pipeline.start()

    pipeline.supervisor.observe(WatchUpdate([], is_listing=True))

    assert pipeline.stages(run_id) == ["RUNNING"]


def test_a_vanished_job_fails_its_run_and_is_not_created_again(pipeline):
    run_id = pipeline.start()
    pipeline.shard.remove(run_id, pipeline.job(run_id).uid, Propagation.BACKGROUND)

    pipeline.supervise()
    pipeline.advance()

    assert (pipeline.stages(run_id), pipeline.job(run_id)) == (["FAILED"], None)
    assert "outcome is unknown" in pipeline.run(run_id).failure_cause


def test_a_job_whose_run_we_do_not_know_is_left_alone(pipeline):
    run_id = pipeline.submit()
    launch = next_launch(pipeline)
    unknown = AttemptId("unknown", 1)
    create(pipeline, msgspec.structs.replace(launch, attempt=unknown))

    pipeline.supervise()
    pipeline.clean_up()

    assert pipeline.shard.find(unknown)
    assert pipeline.stages(run_id) == ["BUFFERED"]


def test_a_report_counts_over_the_jobs_result_and_holds_the_slot_until_the_process_ends(pipeline):
    run_id = pipeline.submit("fail")
    pipeline.schedule()
    pipeline.launch()
    attempt = AttemptId(run_id, 1)

    assert receive_result(pipeline.context, attempt, io.BytesIO(b"first"), 5, "text/plain")
    assert not receive_result(pipeline.context, attempt, io.BytesIO(b"x" * 99_999), 99_999, "text/plain")
    assert pipeline.run(run_id).is_live(attempt)
    pipeline.await_job_end(run_id)
    pipeline.supervise()

    assert pipeline.stages(run_id) == ["COMPLETED"]
    assert (pipeline.database.read(runs.result, run_id).body, pipeline.objects()) == (b"first", [])
    assert pipeline.history(run_id)[-1] == "The algorithm returned its result."
    with pytest.raises(Forbidden):
        receive_result(pipeline.context, attempt, io.BytesIO(b"late"), 4, "text/plain")
