import pytest

from nexus.admission.capacity import ShardLoad, ShardTerms, missing_everywhere
from nexus.admission.lanes import Lane, parse_lane
from nexus.sync.rules.conditions import ShardCopies, Subject, status_of
from nexus.sync.rules.digests import OWNER_LABEL, digest_object
from nexus.sync.rules.statuses import (
    Action,
    MissingDependency,
    State,
    SyncStatus,
    first_missing,
    judge,
    judge_without_original,
)
from nexus.templates.needs import needs_of


def held(uid, content="a", owner=None, kind="Secret", name="x", **fields):
    metadata = {
        "name": name,
        "uid": uid,
        "resourceVersion": "1",
        "generation": 1,
        "labels": {OWNER_LABEL: owner},
    }
    return digest_object(kind, {"metadata": metadata, "data": {"key": content}, **fields})


ORIGINAL = held("original")


@pytest.mark.parametrize(
    ("found", "seeing", "blind", "blind_from_the_start"),
    [
        (None, Action.CREATE, State.FAILING, State.FAILING),
        (held("copy", owner="us"), State.CURRENT, State.UNVERIFIED, State.UNVERIFIED),
        (held("copy", "stale", owner="us"), Action.UPDATE, State.FAILING, State.UNVERIFIED),
        (held("stranger"), State.CURRENT, State.UNVERIFIED, State.FAILING),
        (held("stranger", "other"), State.CLASH, State.CLASH, State.FAILING),
        (held("stranger", "other", owner="them"), State.CLASH, State.CLASH, State.FAILING),
    ],
)
def test_an_outage_makes_nothing_usable_that_was_known_not_to_be(found, seeing, blind, blind_from_the_start):
    judged, is_ours = judge(ORIGINAL, found, "us"), bool(found and found.owner == "us")

    assert getattr(judged, "state", judged) == seeing
    assert [judge_without_original(last, is_ours, "down").state for last in (judged, None)] == [
        blind,
        blind_from_the_start,
    ]


def test_during_an_outage_what_was_absent_holds_back_only_runs_that_require_it_and_ends_none():
    sync_status = judge_without_original(SyncStatus(State.ABSENT), False, "down")
    lane = Lane("default", "", 0, (), "needs")

    def load(sync_status):
        return ShardLoad(
            ShardTerms("east", 1), missing_dependencies={"needs": MissingDependency("Secret/x", sync_status)}
        )

    assert [str(first_missing({"Secret/x": each}, {"Secret/x": sync_status})) for each in (False, True)] == [
        "None",
        "Secret x (down)",
    ]
    assert [
        list(missing_everywhere(lane, [load(each)])) for each in (sync_status, SyncStatus(State.ABSENT))
    ] == [
        [],
        ["east"],
    ]


@pytest.mark.parametrize(
    "fields",
    [{"type": "kubernetes.io/service-account-token"}, {"kind": "ConfigMap", "name": "kube-root-ca.crt"}],
)
def test_what_belongs_to_one_cluster_is_never_copied(fields):
    original = held("original", **fields)

    assert [judge(original, found, "us").state for found in (None, held("theirs", "b", **fields))] == [
        State.FAILING,
        State.OWN,
    ]


def test_a_cluster_to_which_nothing_is_copied_is_not_called_synced_but_a_local_shard_needs_nothing():
    template = held("original", kind="NexusAlgorithmTemplate")

    def synced(is_local):
        status = status_of(Subject(template, {}, (), None), [ShardCopies("a", None, None, is_local)], {})
        return status["conditions"][-1]["status"]

    assert (synced(is_local=False), synced(is_local=True)) == ("False", "True")


def test_one_required_mention_makes_an_item_required_and_odd_ones_are_passed_over():
    environment = {
        "environmentVariables": [
            {"name": "A", "valueFrom": "odd"},
            {"name": "B", "valueFrom": {"secretKeyRef": 1}},
        ],
        "mappedEnvironmentVariables": [
            {each: {"name": "x", "optional": True}} for each in ("secretRef", "configMapRef")
        ],
        "secretFileMounts": {"x": {}},
    }

    assert needs_of({"runtimeEnvironment": environment}) == {"ConfigMap/x": False, "Secret/x": True}


def test_a_lane_that_was_stored_without_needs_keeps_its_key():
    key = '["default","ab",0,["east"]]'

    assert parse_lane(key).key == key
