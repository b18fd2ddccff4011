"""What every shard must do with the same Job."""

import pytest

from nexus.runs.jobs import Verdict
from nexus.runs.stages import Propagation
from nexus.shards.protocol import JobRefused
from tests.support.processes import eventually

STOPS_WHEN_ASKED = "trap 'exit 1' TERM; sleep 600 & wait"


def test_exit_codes_decide_the_verdict(either):
    cases = {
        either.launch("exit 0"): Verdict.SUCCEEDED,
        either.launch("exit 3", fatal=[3], transient=[3], retries=5): Verdict.FATAL_EXIT,
        either.launch("exit 4", fatal=[3], retries=0): Verdict.OUT_OF_RETRIES,
        either.launch("exit 75", transient=[75], retries=0, deadline=6): Verdict.OUT_OF_TIME,
        either.launch(STOPS_WHEN_ASKED, deadline=4): Verdict.OUT_OF_TIME,
    }

    assert {attempt: either.ended(attempt).verdict for attempt in cases} == cases


def test_a_failure_is_retried_within_the_budget_and_its_exit_code_is_told(either):
    attempt = either.launch("exit 4", retries=1)

    assert either.until(attempt, lambda job: "code 4" in (job.message or "")).verdict is None
    assert either.ended(attempt).verdict is Verdict.OUT_OF_RETRIES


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

    assert either.ended(attempt).verdict is Verdict.SUCCEEDED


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

    assert either.shard.remove(attempt, "another-uid", propagation)
    assert either.shard.find(attempt).uid == uid
    eventually(lambda: either.shard.remove(attempt, uid, propagation), 20)
    assert either.shard.find(attempt) is None


def test_a_job_that_ended_while_nobody_watched_is_seen_afterwards(either):
    attempt = either.launch("sleep 1; exit 3", fatal=[3])
    either.close()
    unwatched = either.open_shard(either.installation)
    eventually(lambda: unwatched.find(attempt).ended, 60)
    unwatched.close()

    either.start()

    job = either.ended(attempt)
    assert (job.verdict, "code 3" in job.message) == (Verdict.FATAL_EXIT, True)
