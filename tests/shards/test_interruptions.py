"""The moments of an interruption, which pass too quickly on a real node for a test to stop at each."""

import pytest
from msgspec import structs

from nexus.runs.jobs import JobResult
from nexus.runs.records import AttemptId
from nexus.shards.kubernetes.pods import read_pod
from nexus.shards.kubernetes.status import read_job, state_of
from nexus.templates.jobs.labels import INTERRUPTED, job_labels

LABELS = job_labels("ours", "work", "default", AttemptId("0c1f0000-0000-4000-8000-000000000000", 1))
SUSPENDED = {"conditions": [{"type": "Suspended", "status": "True"}]}


def deleted_pod(phase):
    at = "2030-01-01T00:00:00Z"
    metadata = {
        "name": phase,
        "uid": phase,
        "labels": LABELS,
        "creationTimestamp": at,
        "deletionTimestamp": at,
    }
    return read_pod({"metadata": metadata, "spec": {"nodeName": "node"}, "status": {"phase": phase}})


def state_with(status, pods):
    job = {"metadata": {"uid": "uid", "labels": LABELS | {INTERRUPTED: "true"}}, "spec": {}, "status": status}
    return state_of(read_job(job, "ours"), pods, lambda _: [])


@pytest.mark.parametrize(
    ("status", "phases", "has_stopped"),
    [
        pytest.param({}, ["Succeeded"], False, id="the controller may still create a pod"),
        pytest.param(SUSPENDED | {"active": 1}, ["Succeeded"], False, id="a pod is yet to be deleted"),
        pytest.param(SUSPENDED | {"terminating": 1}, ["Running"], False, id="the pod uses its grace"),
        pytest.param(SUSPENDED | {"terminating": 1}, [], False, id="the pod has not been seen"),
        pytest.param(SUSPENDED | {"terminating": 2}, ["Failed"], False, id="a member has not been seen"),
        pytest.param(SUSPENDED | {"terminating": 1}, ["Succeeded"], True, id="the controller lags"),
        pytest.param(SUSPENDED, [], True, id="the pod is gone"),
    ],
)
def test_an_interrupted_job_has_stopped_once_every_pod_is_known_to_have_ended(status, phases, has_stopped):
    state = state_with(status, [deleted_pod(each) for each in phases])

    assert (state.ended, state.result) == (has_stopped, JobResult.INTERRUPTED if has_stopped else None)


def test_a_pod_that_was_not_seen_to_be_deleted_is_not_taken_for_the_one_that_is_terminating():
    """It is an earlier pod, or one in which a sidecar lives on."""
    pod = structs.replace(deleted_pod("Succeeded"), is_deleted=False)

    assert not state_with(SUSPENDED | {"terminating": 1}, [pod]).ended
