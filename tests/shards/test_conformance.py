"""What every shard must do with the same Job."""

import pytest

from nexus.runs.jobs import JobResult, Reason
from nexus.runs.stages import Propagation
from nexus.shards.protocol import JobRefused
from tests.support.manifests import STOPS_WHEN_ASKED
from tests.support.processes import eventually


def test_exit_codes_decide_the_job_result(either):
    cases = {
        either.launch("exit 0"): JobResult.SUCCEEDED,
        either.launch("exit 3", fatal=[3], transient=[3], retries=5): JobResult.FATAL_EXIT,
        either.launch("exit 4", fatal=[3], retries=0): JobResult.OUT_OF_RETRIES,
        either.launch("exit 75", transient=[75], retries=0, deadline=6): JobResult.OUT_OF_TIME,
        either.launch(STOPS_WHEN_ASKED, deadline=4): JobResult.OUT_OF_TIME,
    }

    assert {attempt: either.ended(attempt).result for attempt in cases} == cases


def test_a_failure_is_retried_within_the_budget_and_its_exit_code_is_told(either):
    attempt = either.launch("exit 4", retries=1)

    assert either.until(attempt, lambda job: job.condition and "code 4" in job.condition.text).result is None
    assert either.ended(attempt).result is JobResult.OUT_OF_RETRIES


def test_arguments_and_variables_are_expanded_alike(either):
    variables = [
        {"name": "A", "value": "first"},
        {"name": "B", "value": "$(A) $$(A) $(C) $$"},
        {"name": "A", "value": "later"},
        {"name": "C", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        {"name": "D", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "k", "optional": True}}},
    ]
    check = (
        """[ "$A|$B|$C|${D-unset}|$0|$NEXUS_ATTEMPT" = 'later|first $(A) $(C) $|nexus|unset|later b|1' ]"""
    )

    attempt = either.launch(
        "", args=[check.replace("$", "$$"), "$(A) b"], runtimeEnvironment={"environmentVariables": variables}
    )

    assert either.ended(attempt).result is JobResult.SUCCEEDED


def test_a_repeated_create_adopts_our_job_but_never_a_strangers(either):
    attempt, job = either.job("exit 0")
    _, strangers = either.job("exit 0", attempt, installation="other")
    stranger = either.open_shard("other")

    try:
        assert (
            either.shard.create(job, None) == either.shard.create(job, None) == either.shard.find(attempt).uid
        )
        with pytest.raises(JobRefused, match="already exists"):
            stranger.create(strangers, None)
        assert stranger.find(attempt) is None
    finally:
        stranger.close()


@pytest.mark.parametrize("propagation", list(Propagation))
def test_a_job_is_removed_only_by_its_uid(either, propagation):
    attempt = either.launch("trap '' TERM; sleep 600")
    uid = either.until(attempt, lambda job: job.started).uid

    assert either.shard.remove(attempt.job_name, "another-uid", propagation)
    assert either.shard.find(attempt).uid == uid
    eventually(lambda: either.shard.remove(attempt.job_name, uid, propagation), 20)
    assert either.shard.find(attempt) is None


def test_a_job_that_ended_while_nobody_watched_is_seen_afterwards(either):
    attempt = either.launch("sleep 1; exit 3", fatal=[3])
    either.close()
    unwatched = either.open_shard(either.installation)
    eventually(lambda: unwatched.find(attempt).ended, 60)
    unwatched.close()

    either.start()

    job = either.ended(attempt)
    assert (job.result, "code 3" in job.condition.text) == (JobResult.FATAL_EXIT, True)


def test_a_failures_last_lines_and_kind_come_with_its_state(either):
    fatal = either.launch("echo first; echo last >&2; exit 3", fatal=[3])
    transient = either.launch("exit 75", transient=[75])

    assert either.ended(fatal).condition.last_lines.split() in (["first", "last"], ["last", "first"])
    assert (
        either.until(transient, lambda job: job.started and job.condition).condition.kind
        is Reason.TRANSIENT_EXIT
    )


def test_the_inventory_has_every_installations_jobs(either):
    ended, running = either.launch("exit 0"), either.launch(STOPS_WHEN_ASKED)
    either.ended(ended)
    stranger = either.open_shard("other")
    try:
        found = {job.name: job.ended for job in stranger.inventory()}
    finally:
        stranger.close()

    assert (found[ended.job_name], found[running.job_name]) == (True, False)


def test_an_interrupted_job_gets_its_grace_and_neither_succeeds_nor_starts_again(either):
    brief_grace = {"podTemplate": {"spec": {"terminationGracePeriodSeconds": 2}}}
    attempts = [
        either.launch("trap 'sleep 1; exit 0' TERM; sleep 600 & wait"),
        either.launch("trap 'exit 3' TERM; sleep 600 & wait", fatal=[3]),
        either.launch("trap 'exit 4' TERM; sleep 600 & wait", retries=5),
        either.launch("trap '' TERM; sleep 600", dispatch=brief_grace),
        either.launch("trap 'exit 0' TERM; sleep 600 & wait", dispatch={"replicas": 2}),
    ]

    for attempt in attempts:
        uid = either.until(attempt, lambda job: job.started).uid
        either.shard.interrupt(attempt, "another-uid")
        assert either.shard.find(attempt).result is None
        either.shard.interrupt(attempt, uid)

    assert [either.until(each, lambda job: job.result).result for each in attempts] == [
        JobResult.INTERRUPTED
    ] * 5


def test_a_gang_succeeds_only_whole_and_its_failure_names_the_rank(either):
    gang = {"dispatch": {"replicas": 2}}
    whole = either.launch(
        '[ "$WORLD_SIZE" = 2 ] && [ "${NEXUS_PEERS%%,*}" = "$MASTER_ADDR" ] && sleep $RANK', **gang
    )
    broken = either.launch(
        f'[ "$RANK" = 1 ] && sleep 1 && echo lost && exit 7; {STOPS_WHEN_ASKED}', retries=3, **gang
    )

    assert either.ended(whole).result is JobResult.SUCCEEDED
    job = either.until(broken, lambda job: job.result)
    assert (job.result, job.condition.rank, job.condition.exit_code) == (JobResult.OUT_OF_RETRIES, 1, 7)
    assert job.condition.last_lines.split() == ["lost"]
