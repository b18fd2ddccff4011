import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from nexus.access.rights import ANYONE, Caller, Grant, Role
from nexus.access.tokens import ApiToken
from nexus.errors import Conflict, Forbidden, InvalidRequest
from nexus.maintenance.retention import Retention
from nexus.runner.data.files import reference
from nexus.runs.outcomes import RESULT_STORED
from nexus.runs.stages import Stage
from nexus.service.files import receive_upload
from nexus.service.fleet.manifest_changes import ManifestRecorder
from nexus.service.retry import retry
from nexus.service.schedules import managing
from nexus.service.schedules.owners import AccessRules
from nexus.service.schedules.reading import describe
from nexus.store.queries import runs, schedules
from nexus.store.queries.fleet import tokens
from nexus.store.queries.outputs import files
from nexus.store.transitions.finish import finish
from nexus.store.transitions.restore import hold_unfinished
from tests.support.endings import fail
from tests.support.manifests import queue, schedule, template
from tests.support.processes import eventually
from tests.support.statements import writes

SUBMITTER = Grant(Role.SUBMITTER)


def test_many_servers_give_each_tick_one_run(calendar, pipeline):
    for number in range(20):
        calendar.define(f"s{number}", overlap="allow")

    with ThreadPoolExecutor(4) as servers:
        for _ in range(3):
            pipeline.clock.now += 3600
            list(servers.map(calendar.pass_hours, [0] * 4))

    assert sorted(calendar.hours_run()) == [9] * 20 + [10] * 20 + [11] * 20
    assert calendar.ticks("s7") == [("submitted", 1)] * 3


def test_a_run_is_told_its_time_and_neither_it_nor_its_retry_is_memoized(calendar, pipeline):
    pipeline.define(template("told", "echo $NEXUS_SCHEDULED_TIME", dispatch={"memoizeSeconds": 86_400}))
    calendar.define(algorithm="told", timeZone="Asia/Tokyo", overlap="allow")
    pipeline.context.write(finish, {pipeline.submit("told"): RESULT_STORED})
    assert pipeline.run(pipeline.submit("told")).memo_of

    calendar.pass_hours(1)
    pipeline.advance()
    run = calendar.runs()[-1]
    pipeline.await_job_end(run.id)
    pipeline.supervise()
    pipeline.conclude()
    again = pipeline.run(retry(pipeline.context, pipeline.intake, ANYONE, [pipeline.run(run.id)])[run.id])

    assert pipeline.log(run.id) == "2027-01-15T18:00:00+09:00\n"
    assert (again.schedule, again.scheduled_time, again.notify) == ("hourly", run.scheduled_time, run.notify)
    assert (run.memo_of, again.memo_of) == (None, None)


@pytest.mark.parametrize(
    ("overlap", "stages", "outcomes", "told"),
    [
        ("skip", ["BUFFERED"], ["submitted", "skipped", "skipped"], ["schedule.missed"]),
        ("allow", ["BUFFERED"] * 3, ["submitted"] * 3, []),
        ("replace", ["CANCELLED", "CANCELLED", "BUFFERED"], ["submitted"] * 3, ["run.failure"] * 2),
    ],
)
def test_overlap(calendar, overlap, stages, outcomes, told):
    calendar.define(overlap=overlap)

    for _ in range(3):
        calendar.pass_hours(1)

    assert [run.stage for run in calendar.runs()] == stages
    assert ([outcome for outcome, _ in calendar.ticks()], calendar.told()) == (outcomes, told)


@pytest.mark.parametrize(
    ("fields", "hours", "missed"),
    [
        ({"catchUp": "none"}, [], 5),
        ({}, [13], 4),
        ({"catchUp": "all"}, [9, 10, 11, 12, 13], 0),
        ({"catchUp": "all", "catchUpLimit": 2}, [12, 13], 3),
        ({"catchUp": "all", "overlap": "replace"}, [13], 4),
    ],
)
def test_catch_up_after_an_outage(calendar, fields, hours, missed):
    calendar.define(**fields)

    calendar.pass_hours(5.5)

    assert calendar.hours_run() == hours
    assert calendar.ticks() == [("missed", missed)] * bool(missed) + [("submitted", 1)] * len(hours)
    assert calendar.told() == ["schedule.missed"] * bool(missed)
    assert calendar.get().due_at == calendar.pipeline.clock.now + 1800


@pytest.mark.parametrize(("has_ended", "hours"), [(True, [9, 10, 11]), (False, [9])])
def test_after_an_outage_late_ticks_wait_for_news_of_the_last_run(calendar, pipeline, has_ended, hours):
    calendar.define(catchUp="all")
    calendar.pass_hours(1)
    calendar.pass_hours(2.5)
    assert calendar.ticks() == [("submitted", 1)]

    if has_ended:
        fail(pipeline, calendar.runs()[0].id)
    calendar.pass_hours(0.05)

    assert (calendar.hours_run(), calendar.ticks()[-1]) == (
        hours,
        ("submitted", 1) if has_ended else ("skipped", 2),
    )


def test_a_short_restart_misses_no_tick_even_without_catch_up(calendar):
    calendar.define(catchUp="none")

    calendar.pass_hours(1 + 50 / 3600)

    assert calendar.hours_run() == [9]


def test_a_backfill_runs_each_tick_once_in_order_and_is_not_replaced(calendar, pipeline):
    calendar.define(overlap="replace")
    calendar.pass_hours(1.01)
    with pytest.raises(Conflict, match="has not finished"):
        calendar.backfill(4)
    fail(pipeline, calendar.runs()[0].id)
    assert calendar.told() == ["run.failure"]

    fired = calendar.backfill(4)
    calendar.pass_hours(0.99)

    assert (calendar.hours_run(), len(fired.earlier_ids)) == ([9, 6, 7, 8], 1)
    assert calendar.ticks()[-1] == ("skipped", 1)
    for run in fired.runs:
        pipeline.release()
        assert [each.id for each in calendar.runs() if each.lane] == [run.id]
        fail(pipeline, run.id)
    assert calendar.told() == ["schedule.missed", "sweep.failure"]
    calendar.pass_hours(0.01)
    assert [run.scheduled_time[11:13] for run in calendar.backfill(5).runs] == ["10"]
    with pytest.raises(InvalidRequest, match="may have 10,000 ticks"):
        calendar.backfill(10_002)


def test_run_now_obeys_overlap_and_is_safe_to_repeat(calendar):
    managing.pause(calendar.context, ANYONE, calendar.define())

    assert calendar.run_now("a") == calendar.run_now("a")
    with pytest.raises(Conflict, match="overlap is skip"):
        calendar.run_now("b")
    assert calendar.ticks() == [("submitted", 1)]


def test_a_pause_leaves_its_ticks_out_and_an_edit_loses_none(calendar, pipeline):
    managing.pause(calendar.context, ANYONE, calendar.define(catchUp="all"))
    calendar.pass_hours(3.5)
    assert calendar.define(tag="edited").due_at is None
    managing.resume(calendar.context, calendar.owners, ANYONE, calendar.get())

    pipeline.clock.now += 1800
    calendar.define(tag="again")
    calendar.pass_hours(0)

    assert (calendar.hours_run(), calendar.runs()[0].tag) == ([12], "again")


def test_a_refused_tick_is_told_once_and_delays_no_other_schedule(calendar, pipeline):
    pipeline.define(template("doomed"))
    calendar.define(algorithm="doomed")
    calendar.define("other", overlap="allow")
    pipeline.define()

    calendar.pass_hours(1)
    calendar.pass_hours(1)

    (message,) = calendar.deliver()
    assert (message["type"], calendar.ticks()) == ("schedule.failure", [("refused", 1)] * 2)
    assert "No valid configuration found for: doomed" in message["data"]["cause"]
    assert calendar.hours_run() == [9, 10]


def test_ticks_from_before_a_restore_are_not_run_again(calendar, pipeline):
    calendar.define(catchUp="all")
    pipeline.clock.now += 2.5 * 3600
    pipeline.database.write(hold_unfinished, str)

    calendar.pass_hours(0.5)

    assert (calendar.hours_run(), calendar.ticks()) == ([11], [("missed", 2), ("submitted", 1)])


def issue(pipeline, token_id, grant=SUBMITTER):
    pipeline.database.write(tokens.add, token := ApiToken(token_id, "planner", grant, 0), token_id)
    return token.caller


def test_it_stops_with_its_owners_last_token_and_never_gains_rights(calendar, pipeline):
    calendar.follow(AccessRules(demands_tokens=True))
    calendar.define(caller=issue(pipeline, "a", Grant(Role.SUBMITTER, ("sleep",))), overlap="allow")
    issue(pipeline, "b", Grant(Role.OPERATOR))
    pipeline.database.write(tokens.revoke, "a")
    calendar.pass_hours(1)
    (run,) = calendar.runs()
    assert (run.submitted_by, run.delegated_grants) == (
        "token:planner",
        '[{"role":"submitter","algorithms":["sleep"]}]',
    )

    pipeline.database.write(tokens.revoke, "b")
    issue(pipeline, "c", Grant(Role.VIEWER))
    calendar.pass_hours(1)
    calendar.pass_hours(1)

    assert (calendar.hours_run(), calendar.told()) == ([9], ["schedule.failure"])
    assert "may no longer submit sleep" in calendar.get().pause_reason
    for act in (
        calendar.run_now,
        lambda: managing.resume(calendar.context, calendar.owners, ANYONE, calendar.get()),
    ):
        with pytest.raises(Forbidden, match="may no longer"):
            act()


@pytest.mark.parametrize("withdrawal", ["groups", "mapping", "absence", "none"])
def test_it_stops_when_a_person_loses_their_rights(calendar, pipeline, withdrawal):
    calendar.follow(AccessRules(True, (SUBMITTER,), sign_in_days=1))
    calendar.define(caller=Caller("oidc:u-17", (SUBMITTER,)))

    if withdrawal == "groups":
        calendar.owners.confirm(Caller("oidc:u-17", ()))
        eventually(lambda: calendar.get().confirmed_grants == "[]")
    elif withdrawal == "mapping":
        calendar.follow(AccessRules(True, (Grant(Role.SUBMITTER, queues=("other",)),)))
    calendar.pass_hours(25 if withdrawal == "absence" else 1)

    assert (len(calendar.runs()), bool(calendar.get().due_at)) == (
        (1, True) if withdrawal == "none" else (0, False)
    )


def test_an_anonymous_schedule_stops_once_tokens_are_demanded(calendar):
    calendar.define()
    calendar.follow(AccessRules(demands_tokens=True))

    calendar.pass_hours(1)

    assert (calendar.runs(), calendar.get().due_at) == ([], None)


def test_a_namesake_cannot_replace_the_runs_of_someone_elses_deleted_schedule(calendar, pipeline):
    first, second = (Caller(f"token:{name}", (SUBMITTER,)) for name in ("first", "second"))
    calendar.define(caller=first)
    calendar.pass_hours(1)
    with pytest.raises(Conflict, match="Someone else"):
        calendar.define(caller=second)
    managing.delete(calendar.context, first, calendar.get())

    calendar.define(caller=second, overlap="replace")
    calendar.pass_hours(1)

    assert [run.stage for run in calendar.runs()] == [Stage.BUFFERED] * 2


def test_its_files_stay_for_as_long_as_it_does(calendar, pipeline):
    digest = hashlib.sha256(b"data").hexdigest()
    receive_upload(pipeline.context, "", digest, [b"data"])
    calendar.define(parameters={"table": reference(digest, "a.csv")})

    pipeline.clock.now += 3 * 86_400
    Retention(pipeline.context).step()
    calendar.pass_hours(0)
    assert [each.name for each in pipeline.database.read(files.of_run, calendar.runs()[0])] == ["a.csv"]

    managing.delete(calendar.context, ANYONE, calendar.get())
    fail(pipeline, calendar.runs()[0].id)
    pipeline.clock.now += 31 * 86_400
    Retention(pipeline.context).step()
    assert pipeline.database.read(files.content, digest) is None


def test_a_manifest_is_followed_through_an_edit_a_slip_and_its_deletion(calendar, pipeline):
    ManifestRecorder(pipeline.context, pipeline.catalog)
    hourly = {"cron": "0 * * * *", "overlap": "allow", "parameters": {"limit": None}}
    pipeline.define(schedule("hourly", "sleep", **hourly))
    calendar.pass_hours(1)
    pipeline.define(queue("night"), schedule("hourly", "sleep", queue="night", **hourly))
    calendar.pass_hours(1)
    pipeline.define(queue("night"), schedule("hourly", "sleep", "0 25 * * *"))
    calendar.pass_hours(1)
    assert "spec.cron: '25' is no valid hour" in str(pipeline.catalog.snapshot.schedule_problems[0])
    with pytest.raises(Conflict, match="comes from a manifest"):
        calendar.define()
    pipeline.define()
    calendar.pass_hours(1)

    assert [(run.queue, run.submitted_by) for run in calendar.runs()] == [
        (name, "schedule:hourly") for name in ("default", "night", "night")
    ]
    assert pipeline.database.read(lambda tx: runs.payload(tx, calendar.runs()[0])).body == b'{"limit":null}'
    assert calendar.get() is None


def test_a_manifest_that_comes_back_has_its_pause_and_its_ticks(calendar, pipeline):
    ManifestRecorder(pipeline.context, pipeline.catalog)
    hourly = schedule("hourly", "sleep", "0 * * * *", overlap="allow")
    pipeline.define(hourly)
    calendar.backfill(2)
    managing.pause(calendar.context, ANYONE, calendar.get())

    pipeline.define()
    pipeline.define(hourly)

    assert (calendar.get().pause_reason, len(calendar.ticks()), calendar.backfill(2).runs) == (
        "Paused.",
        2,
        [],
    )
    managing.resume(calendar.context, calendar.owners, ANYONE, calendar.get())
    pipeline.define()
    pipeline.define(hourly)
    assert calendar.get().due_at == pipeline.clock.now + 3600
    pipeline.define()
    assert not calendar.define().is_from_manifest


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"algorithm": "wrok"}, "No valid configuration found for: wrok"),
        ({"queue": "nope"}, "There is no queue 'nope'"),
        ({"parameters": {"n": "one"}}, "do not fit the schema of work"),
        ({"notify": {"to": ["hoook"]}}, "there is no destination 'hoook'"),
    ],
)
def test_a_manifest_that_could_not_work_says_so_before_its_first_tick(calendar, pipeline, fields, reason):
    ManifestRecorder(pipeline.context, pipeline.catalog)
    work = template("work", dispatch={"parameterSchema": {"properties": {"n": {"type": "integer"}}}})
    pipeline.define(work, schedule("hourly", **{"algorithm": "work"} | fields))

    (found,) = describe(
        calendar.context, calendar.owners, pipeline.catalog.snapshot, ANYONE, [calendar.get()]
    )

    assert reason in found.reason


def test_a_manifest_waits_for_its_name_and_takes_no_callers_schedule(calendar, pipeline):
    ManifestRecorder(pipeline.context, pipeline.catalog)
    calendar.define()
    pipeline.define(schedule("hourly", "pass"))
    assert pipeline.database.read(schedules.not_from_manifests, ["hourly"]) == ["hourly"]

    managing.delete(calendar.context, ANYONE, calendar.get())

    assert (calendar.get().algorithm, calendar.get().is_from_manifest) == ("pass", True)


def test_many_manifests_are_stored_and_deleted_in_short_transactions(pipeline):
    def stored():
        return len(pipeline.database.read(schedules.page, ANYONE, 1000, ""))

    pipeline.define(*(schedule(f"leap-{number}", "sleep", "0 0 29 2 *") for number in range(450)))
    for expected in (450, 0):
        recorder = ManifestRecorder(pipeline.context, pipeline.catalog)
        pipeline.catalog.before_swap.clear()
        with writes(pipeline.database) as transactions:
            recorder._adopt(pipeline.catalog.snapshot)

        assert (stored(), len(transactions)) == (expected, 3)
        pipeline.define()
