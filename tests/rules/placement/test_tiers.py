"""Exclusive CPUs and tiers: in the Job, at load, and in placement."""

import json

import msgspec
import pytest
from msgspec import structs

from nexus.admission.queues import QueueLoad
from nexus.admission.reasons import wait_of
from nexus.errors import InvalidRequest
from nexus.placement import Demand, cpusets
from nexus.placement.pinning import Pins, read_report, with_pinning
from nexus.runs.records import AttemptId, PlacementConstraints
from nexus.templates.checks import template_faults
from nexus.templates.configuration import Configuration
from nexus.templates.jobs.render import Access, JobDetails, render_job
from nexus.templates.models import TemplateSpec, WorkgroupSpec
from nexus.templates.overrides import apply_overrides, parse_overrides
from nexus.templates.tiers import EXCLUSIVE_CPUS, tier_of_pod
from tests.agent.machine import PAIRED
from tests.support.manifests import asking, template
from tests.support.snapshots import decide, lane, local, node, shard, snapshot, waiting

MID_CPU, MID_MEMORY = "kubernetes.io/mid-cpu", "kubernetes.io/mid-memory"
WHOLE_CORES = {"full-pcpus-only": "true"}


def spec(resources=None, **dispatch):
    return TemplateSpec.model_validate(
        template("a", computeResources=asking(2) if resources is None else resources, dispatch=dispatch)[
            "spec"
        ]
    )


def pod(of_spec, workgroup=None, **constraints):
    configuration = Configuration(algorithm="a", spec=of_spec, workgroup=workgroup)
    return render_job(
        configuration,
        JobDetails("i", AttemptId("r", 1), "s", constraints=PlacementConstraints(**constraints)),
        Access("", ""),
    )["spec"]["template"]


def demand(**dispatch):
    return Demand.of_run(Configuration(algorithm="a", spec=spec(**dispatch)), "default")


def reported(name="n", reserved="0", options=None, taken=(), pods=(), **changes):
    annotations = {
        cpusets.POLICY: json.dumps({"policy": "static", "reservedCPUs": reserved, "options": options or {}}),
        cpusets.TOPOLOGY: msgspec.json.encode({"detail": PAIRED}).decode(),
        cpusets.ALLOCATIONS: json.dumps([{"uid": each, "cpuset": each} for each in taken] or None),
    } | {getattr(cpusets, key): value for key, value in changes.items()}
    metadata = {
        "name": name,
        "annotations": {key: value for key, value in annotations.items() if value is not None},
    }
    return with_pinning(node(name, memory=1 << 40), read_report({"metadata": metadata}), pods)


def reason(asked, *loads, **fields):
    return wait_of(1, lane(), asked, snapshot(*loads, **fields)).reason("default")


def with_mid(cpus, ordinary=8):
    plain = node(cpus=ordinary, memory=1 << 40)
    return structs.replace(
        plain, allocatable={**plain.allocatable, MID_CPU: cpus * 1000, MID_MEMORY: 1 << 40}
    )


def test_a_tier_translates_resources_and_a_fallback_does_not():
    resources = {"limits": {"cpu": "2", "memory": "2Gi", "nvidia.com/gpu": "1"}, "requests": {"cpu": "500m"}}
    mid, batch = spec(resources, tier="mid", qos="LS", fallback=True), pod(spec(tier="batch"))

    in_tier, ordinary = pod(mid), pod(mid, has_fallen_back=True)

    assert in_tier["spec"]["containers"][0]["resources"] == {
        "limits": {MID_CPU: "2000", MID_MEMORY: "2Gi", "nvidia.com/gpu": "1"},
        "requests": {MID_CPU: "500", MID_MEMORY: "2Gi", "nvidia.com/gpu": "1"},
    }
    assert ordinary["spec"]["containers"][0]["resources"] == resources
    assert list(batch["spec"]["containers"][0]["resources"]["limits"]) == [
        "kubernetes.io/batch-cpu",
        "kubernetes.io/batch-memory",
    ]
    classes = [
        (each["spec"].get("priorityClassName"), each["metadata"]["labels"].get("koordinator.sh/qosClass"))
        for each in (in_tier, batch, ordinary)
    ]
    assert classes == [("koord-mid", "LS"), ("koord-batch", "BE"), (None, None)]


def test_a_pinned_job_is_guaranteed_and_kept_to_its_nodes_within_its_workgroups_terms():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in "ab"]
    workgroup = WorkgroupSpec(
        cluster="s", affinity={"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}
    )

    found = pod(
        spec({"limits": {"memory": "2Gi"}, "requests": {"memory": "1Gi"}}, exclusiveCpus=4),
        workgroup,
        nodes=("x", "y"),
    )["spec"]

    assert found["containers"][0]["resources"] == {
        side: {"cpu": "4", "memory": "2Gi"} for side in ("limits", "requests")
    }
    kept = Demand.of_pod(found).affinity.required.node_selector_terms
    cases = [("x", {"a": ""}), ("y", {"b": ""}), ("x", {}), ("z", {"a": ""})]
    assert [any(term.matches(*case) for term in kept) for case in cases] == [True, True, False, False]


@pytest.mark.parametrize(
    ("given", "field"),
    [
        (spec(qos="BE"), "qos"),
        (spec(qos="BE", tier="prod"), "qos"),
        (spec(qos="LSR"), "qos"),
        (spec(qos="LSR", tier="mid"), "qos"),
        (spec(qos="LS", tier="batch"), "qos"),
        (spec(qos="LSE", tier="mid"), "qos"),
        (spec(asking("1500m"), qos="LSR", tier="prod"), "qos"),
        (spec({}, qos="LSE"), "qos"),
        (spec(tier="mid", exclusiveCpus=1), "exclusiveCpus"),
        (spec({}, exclusiveCpus=1), "exclusiveCpus"),
        (spec({"limits": {EXCLUSIVE_CPUS: "1"}}), "exclusiveCpus"),
        (spec({"limits": {"cpu": "1"}}, tier="mid"), "tier"),
        (spec(fallback=True), "fallback"),
        (spec(qos="LSR", tier="prod"), None),
        (spec(asking("1500m"), qos="LSE", exclusiveCpus=2), None),
        (spec(qos="LS", tier="mid"), None),
        (spec(qos="LS"), None),
        (spec(tier="free"), None),
    ],
)
def test_what_koordinator_would_refuse_is_refused_at_load(given, field):
    assert [path for path, _ in template_faults(given)] == ([f"dispatch.{field}"] if field else [])


def test_no_request_can_override_its_way_around_that():
    halved = parse_overrides(b'{"computeResources": {"limits": {"cpu": "500m"}}}')

    for given, words in ((spec(exclusiveCpus=2), "fixes its CPUs"), (spec(qos="LSE"), "whole number")):
        with pytest.raises(InvalidRequest, match=words):
            apply_overrides(given, halved)


def test_a_pods_class_goes_by_its_label_then_its_priority_then_its_qos():
    assert [tier_of_pod({}, priority) for priority in (9999, 7000, 7999, 8000, 5000, 3999, None)] == [
        "prod",
        "mid",
        "mid",
        "prod",
        "batch",
        "free",
        "prod",
    ]
    assert tier_of_pod({"koordinator.sh/priority-class": "koord-mid"}, 9000) == "mid"
    assert tier_of_pod({"koordinator.sh/qosClass": "BE"}, 0) == "batch"


def test_free_cpus_leave_out_the_reserved_the_taken_and_those_that_a_report_has_yet_to_mention():
    pods = [
        Pins("2-3", 2, frozenset(), True),
        Pins("new", 1, frozenset(), False),
        Pins("k", 1, frozenset({7}), False),
    ]

    assert reported(taken=["2-3"]).free(EXCLUSIVE_CPUS) == 5
    assert reported(taken=["2-3"], pods=pods).free(EXCLUSIVE_CPUS) == 3
    assert reported(taken=["2-3"], pods=pods).without_runs().free(EXCLUSIVE_CPUS) == 5
    assert reported(taken=["2"], options=WHOLE_CORES).free(EXCLUSIVE_CPUS) == 4


@pytest.mark.parametrize(
    "changes",
    [
        {"ALLOCATIONS": None},
        {"ALLOCATIONS": '[{"uid": "a", "cpus'},
        {"ALLOCATIONS": '[{"uid": "a"}]'},
        {"ALLOCATIONS": '[{"cpuset": "3-"}]'},
        {"ALLOCATIONS": "[" * 100_000},
        {"TOPOLOGY": "{}"},
        {"POLICY": None},
        {"POLICY": ""},
        {"POLICY": '{"policy": "static"}'},
    ],
    ids=range(9),
)
def test_a_broken_report_is_named_and_never_counts_as_free_cpus(changes):
    nodes = {"s": [reported(**changes)]}

    assert "its CPU report is unusable" in reason(demand(exclusiveCpus=1), shard("s"), nodes=nodes)
    assert len(decide({lane(): waiting(1)}, snapshot(shard("s"), nodes=nodes))) == 1


def test_pinned_runs_go_only_where_there_are_cpus_and_the_rest_are_told_why():
    nodes = [
        reported("a", "0-3"),
        reported("b", "0-1"),
        reported("c", "0", WHOLE_CORES),
        reported("d", POLICY='{"policy":"none"}'),
    ]
    given, asked = snapshot(shard("s"), shard("unseen"), nodes={"s": nodes}), demand(exclusiveCpus=3)

    allowed_nodes = [
        set(each.constraints.nodes) for each in decide({lane(): waiting(*range(5), asks=asked)}, given)
    ]

    assert allowed_nodes == [{"a", "b"}, {"b"}, {"b"}]
    assert wait_of(4, lane(), asked, given).shards == {
        "s": "shard s: 0 of 4 nodes fit (2 without 3 free exclusive CPUs, "
        "1: pins only whole cores of 2 CPUs, 1: not reported to have the static CPU policy)",
        "unseen": "shard unseen: CPUs are pinned only on nodes that we can see",
    }


def test_a_run_falls_back_only_when_its_tier_is_full_and_then_within_the_ordinary_quota():
    queue = QueueLoad("default", limits={"cpu": 4000})
    given, asked = (
        snapshot(shard("s"), nodes={"s": [with_mid(4)]}, queues=[queue]),
        demand(tier="mid", fallback=True),
    )

    found = decide({lane(): waiting(*range(6), asks=asked)}, given)

    assert [(each.constraints.has_fallen_back, "cpu" in each.demand.requests) for each in found] == [
        (False, False)
    ] * 2 + [(True, True)] * 2
    assert wait_of(5, lane(), asked, given).reason("default") == (
        "Waiting: queue default is at its quota of 4 CPUs; shard s: 0 of 1 nodes have 2 free mid CPUs."
    )


def test_reclaimed_capacity_must_be_seen_but_a_local_shard_takes_any_run():
    mid, either = demand(tier="mid"), demand(tier="mid", fallback=True)

    assert "no node is seen to have" in reason(mid, shard("unseen"))
    assert "have 2 free mid CPUs, and for a fallback 0 of 1 nodes have 2 free CPUs" in reason(
        either, shard("s"), nodes={"s": [with_mid(1, ordinary=1)]}
    )
    assert [
        each.constraints for each in decide({lane(): waiting(1, asks=either)}, snapshot(shard("unseen")))
    ] == [PlacementConstraints(True)]
    for asked in (mid, demand(exclusiveCpus=64)):
        assert [
            each.constraints for each in decide({lane(): waiting(1, asks=asked)}, snapshot(local(1)))
        ] == [PlacementConstraints()]
