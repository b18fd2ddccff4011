"""What Kubernetes and its runtimes count, and how they word a refusal."""

import pytest

from nexus.admission.capacity import ShardLoad, ShardTerms
from nexus.admission.lanes import Lane
from nexus.agent.cgroups import _weight
from nexus.shards.kubernetes.events import reason_named_in
from nexus.shards.kubernetes.nodes import read_node_pod

INFEASIBLE = {"conditions": [{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]}


@pytest.mark.parametrize(
    ("asked", "allotted", "actual", "status", "counted"),
    [
        (1, 1, 4, {}, 4),
        (4, 1, 1, {}, 4),
        (1, 3, 2, {}, 3),
        (64, 2, 2, INFEASIBLE, 2),
        (64, 2, 2, {"resize": "Infeasible"}, 2),
    ],
)
def test_a_pod_that_is_being_resized_counts_as_for_kube_scheduler(asked, allotted, actual, status, counted):
    state = {"name": "a", "allocatedResources": {"cpu": allotted}, "resources": {"requests": {"cpu": actual}}}
    pod = {
        "metadata": {"uid": "1"},
        "spec": {"containers": [{"name": "a", "resources": {"requests": {"cpu": asked}}}]},
        "status": status | {"containerStatuses": [state]},
    }

    assert read_node_pod(pod, "ours").requests == {"cpu": counted * 1000, "pods": 1}


def test_a_pod_is_weighted_as_by_the_kubelet_and_a_container_as_by_runc():
    shares = 2, 102, 1024, 262_144

    assert [_weight(each, is_pod=True) for each in shares] == [1, 4, 39, 10_000]
    assert [_weight(each, is_pod=False) for each in shares] == [1, 17, 100, 10_000]


@pytest.mark.parametrize(
    ("requested", "limited", "kind"),
    [
        ("limits.memory=1Gi,requests.cpu=4100m", "limits.memory=2Gi,requests.cpu=4", "beyond-quota"),
        ("limits.memory=2048Mi,requests.cpu=4", "limits.memory=2Gi,requests.cpu=4", "quota"),
        ("requests.nvidia.com/gpu=1", "requests.nvidia.com/gpu=0", "beyond-quota"),
        ("pods=1", "pods=0", "quota"),
    ],
)
def test_a_quota_that_is_too_small_is_told_from_one_that_is_full(requested, limited, kind):
    message = f"forbidden: exceeded quota: q, requested: {requested}, used: {limited}, limited: {limited}"

    assert reason_named_in(message) == kind


def test_stalled_jobs_hold_back_only_their_own_shape():
    load = ShardLoad(ShardTerms("east", 3))
    load.held.update(large=2, small=1)
    load.stalled.update(large=2)

    assert [load.room_for(Lane("default", shape, 0, ())) for shape in ("large", "small")] == [0, 2]
