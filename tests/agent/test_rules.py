import errno
import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus.agent import cgroups
from nexus.agent.cgroups import Cgroups, Limits
from nexus.agent.cpu_report import allocations_of, shared_pools
from nexus.agent.limits import Limiter, limits_of
from nexus.agent.mid import Forecast, Measurement, MidSettings, mid_allocatable
from nexus.agent.reservations import RESERVATION, SYSTEM_QOS, cpus_set_aside, reserved_amounts
from nexus.agent.topology import KubeletConfig, policy_of, read_cpus, take_by_topology
from nexus.agent.view import Container, Machine, Pod, read_pod
from nexus.placement.cpusets import format_cpuset, parse_cpuset
from tests.agent.machine import PAIRED, STRIDED, UNLIMITED, limits_in, write_cgroup, write_cpus

G, GIB = 10**9, 1 << 30
MID_CPU, MID_MEMORY = "kubernetes.io/mid-cpu", "kubernetes.io/mid-memory"
HALF = {MID_CPU: 500, MID_MEMORY: 2 * GIB}


def as_text(value):
    return msgspec.json.encode(value).decode()


def state(**entries):
    return json.dumps(
        {"policyName": "static", "defaultCpuSet": "0", "entries": entries, "checksum": 1}
    ).encode()


def amounts(cores, gigabytes):
    return {"cpu": cores * 1000, "memory": gigabytes * G}


@given(st.frozensets(st.integers(0, 40)))
def test_a_cpu_set_survives_being_written(cpus):
    assert parse_cpuset(format_cpuset(cpus)) == cpus
    assert format_cpuset({7, 0, 4, 1, 6}) == "0-1,4,6-7"


@pytest.mark.parametrize("text", ["1-", "3-1", "a", "1,,2", "-1", "0-9999", "1 2"])
def test_a_garbled_cpu_set_is_refused(text):
    with pytest.raises(ValueError, match="is not a list of CPUs"):
        parse_cpuset(text)


@pytest.mark.parametrize("cpus", [PAIRED, STRIDED])
def test_the_topology_is_read_from_the_kernels_folder(tmp_path, cpus):
    assert read_cpus(write_cpus(tmp_path, cpus)) == cpus


@pytest.mark.parametrize(
    ("cpus", "config", "policy"),
    [
        (PAIRED, {"kubeReserved": {"cpu": "2000m"}}, '{"policy":"static","reservedCPUs":"0-1"}'),
        (STRIDED, {"kubeReserved": {"cpu": "1"}}, '{"policy":"static","reservedCPUs":"0"}'),
        (
            STRIDED,
            {"kubeReserved": {"cpu": "1"}, "systemReserved": {"cpu": "100m"}},
            '{"policy":"static","reservedCPUs":"0,4"}',
        ),
        (PAIRED, {"reservedSystemCPUs": "1-4"}, '{"policy":"static","reservedCPUs":"1-4"}'),
        (PAIRED, {"reservedSystemCPUs": "1-4", "cpuManagerPolicy": "none"}, '{"policy":"none"}'),
    ],
)
def test_the_worked_policies(cpus, config, policy):
    assert (
        as_text(policy_of(msgspec.convert({"cpuManagerPolicy": "static"} | config, KubeletConfig), cpus))
        == policy
    )


def test_reserving_takes_sockets_then_cores_then_threads_and_refuses_what_cannot_be():
    assert [format_cpuset(take_by_topology(PAIRED, count)) for count in (3, 5, 7)] == ["0-2", "0-4", "0-6"]
    assert format_cpuset(take_by_topology(STRIDED, 3)) == "0-1,4"
    assert format_cpuset(take_by_topology(PAIRED[:5], 1)) == "4"
    for config, words in (
        ({}, "reserves no CPU"),
        ({"reserved_system_cpus": "7-8"}, "not all on this machine"),
    ):
        with pytest.raises(ValueError, match=words):
            policy_of(KubeletConfig("static", **config), PAIRED)


def test_the_worked_pools_and_allocations():
    assert (
        as_text(shared_pools(PAIRED, {3, 4, 5}))
        == '[{"socket":0,"node":0,"cpuset":"0-2"},{"socket":1,"node":1,"cpuset":"6-7"}]'
    )
    unknown = allocations_of(state(pod={"container1": "1-2", "container2": "2-3"}), [])
    assert as_text(unknown) == '[{"uid":"pod","cpuset":"1-3","managedByKubelet":true}]'


def test_allocations_leave_out_what_koordinator_manages():
    pods = [
        Pod("b", "n", "p"),
        Pod("c", "n", "q", qos="LS"),
        Pod("d", "n", "r", koordinator_pins=frozenset({4})),
    ]

    found = allocations_of(state(e={"x": ""}, d={"x": "4"}, c={"x": "3"}, b={"x": "2"}, a={"x": "1"}), pods)

    assert [(each.uid, each.name) for each in found] == [("a", ""), ("b", "p")]
    assert allocations_of(b'{"policyName":"static","defaultCpuSet":"0-1"}', pods) == []


def test_the_nodes_annotations_set_cpus_aside():
    by_amount = {RESERVATION: '{"resources":{"cpu":"1500m","memory":"1Gi"}}', SYSTEM_QOS: '{"cpuset":"7"}'}
    by_name = {RESERVATION: '{"reservedCPUs":"2-4"}', SYSTEM_QOS: '{"cpuset":"7","cpusetExclusive":false}'}

    assert [cpus_set_aside(each, PAIRED) for each in (by_amount, by_name, {})] == [
        {0, 1, 7},
        {2, 3, 4},
        set(),
    ]
    assert [reserved_amounts(each) for each in (by_amount, by_name)] == [
        {"cpu": 1500, "memory": GIB},
        {"cpu": 3000},
    ]


THRESHOLDS = {"midCPUThresholdPercent": 10, "midMemoryThresholdPercent": 20}
STATIC = {"midReclaimMode": "static", "midStaticCPUReservedPercent": 10, "midStaticMemoryReservedPercent": 10}


@pytest.mark.parametrize(
    ("measured", "settings", "expected"),
    [
        (Measurement(amounts(20, 45), {}, amounts(10, 15)), {}, (10_000, 15 * G)),
        (
            Measurement(amounts(30, 50), {}, amounts(15, 30)),
            THRESHOLDS | {"midUnallocatedPercent": 10},
            (10_000, 42 * G),
        ),
        (Measurement(amounts(30, 50)), {}, (0, 0)),
        (Measurement(amounts(30, 50), {}, amounts(15, 30)), THRESHOLDS | STATIC, (10_000, 21 * G)),
        (Measurement(amounts(95, 220), {}, amounts(15, 30)), {}, (5000, 0)),
        (
            Measurement(None, amounts(30, 5), amounts(15, 30)),
            {"midUnallocatedPercent": 100},
            (50_000, 160 * G),
        ),
    ],
)
def test_the_worked_mid_allocatable(measured, settings, expected):
    machine, asked = Machine("", amounts(100, 210), amounts(100, 200)), amounts(20, 40)
    pods = [
        Pod("a", "", "", requests=asked),
        Pod("b", "", "", "free", requests=asked),
        Pod("c", "", "", requests=asked, is_live=False),
    ]

    found = mid_allocatable(machine, {}, pods, measured, MidSettings.model_validate(settings))

    assert (found[MID_CPU], found[MID_MEMORY]) == expected


def test_the_forecast_lends_only_what_stays_unused():
    forecast = Forecast(MidSettings.model_validate({"warmUpMinutes": 1, "peakMinutes": 24}))
    pods = [Pod("a", "", "", requests=amounts(20, 20)), Pod("b", "", "", "mid", requests=amounts(9, 9))]

    def at(minutes, used, pinned=(), **more):
        return forecast.reclaimable(
            pods, {"a": amounts(used, used), "b": amounts(0, 0), **more}, pinned, 60 * minutes
        )

    assert [at(0, 10), at(1, 0), at(24, 0), at(25, 0)] == [amounts(each, each) for each in (0, 9, 9, 20)]
    assert at(26, 0, pinned={"a"}) == amounts(0, 20)
    pods.append(Pod("greedy", "", ""))
    assert at(27, 0, greedy=amounts(10, 30)) == amounts(9, 0)


def test_the_worked_limits():
    whole, unlimited = Container("a", "", HALF, HALF), Container("a", "", HALF, {})
    tiny = Container("a", "", {MID_CPU: 1}, {MID_CPU: 1})

    assert limits_of([whole]) == Limits(512, 50_000, 2_147_483_648)
    assert limits_of([unlimited]) == Limits(512, -1, -1)
    assert (limits_of([whole, whole]), limits_of([whole, unlimited])) == (
        Limits(1024, 100_000, 4 * GIB),
        Limits(1024, -1, -1),
    )
    assert (limits_of([tiny]), limits_of([whole], 1.5).quota, limits_of([whole] * 999).shares) == (
        Limits(2, 1000, -1),
        33_334,
        262_144,
    )


def test_on_version_2_only_our_own_mid_pods_are_limited_and_a_sidecar_is_spared(tmp_path):
    mid, sidecar = (
        Container("a", "containerd://abc", HALF, HALF),
        Container("b", "containerd://def", {"cpu": 5}, {}),
    )
    kinds = {
        "ours": {"tier": "mid", "is_ours": True, "containers": (mid,)},
        "injected": {"tier": "mid", "is_ours": True, "containers": (mid, sidecar)},
        "another's": {"tier": "mid", "containers": (mid,)},
        "batch": {"tier": "batch", "is_ours": True, "containers": (mid,)},
    }
    pods = {
        name: Pod(f"{index}" * 32, "", name, **fields) for index, (name, fields) in enumerate(kinds.items())
    }
    view = SimpleNamespace(pods=SimpleNamespace(items=pods), nodes=SimpleNamespace(items={}))
    write_cgroup(tmp_path, "f" * 32)
    limiter = Limiter(view, Cgroups(tmp_path))
    limiter.step()
    assert limiter.may_have_work
    made = {
        name: [write_cgroup(tmp_path, pod.uid, each) for each in (None, "abc", "def")]
        for name, pod in pods.items()
    }

    limiter.step()

    limited = {"cpu.weight": "20", "cpu.max": "50000 100000", "memory.max": "2147483648"}
    of_container = limited | {"cpu.weight": "59"}
    assert {name: list(map(limits_in, each)) for name, each in made.items()} == {
        "ours": [limited, of_container, UNLIMITED],
        "injected": [UNLIMITED, of_container, UNLIMITED],
        "another's": [UNLIMITED] * 3,
        "batch": [UNLIMITED] * 3,
    }
    assert not limiter.may_have_work


@pytest.mark.parametrize(
    "more",
    [{"initContainers": [{"name": "mesh", "restartPolicy": "Always"}]}, {"overhead": {"memory": "120Mi"}}],
)
def test_a_native_sidecar_or_a_sandbox_is_not_squeezed_into_the_runs_limits(tmp_path, more):
    metadata = {"uid": "a" * 32, "namespace": "", "name": "", "labels": {"nexus.runs/installation": "i"}}
    spec = {"priority": 7000, "containers": [{"name": "a", "resources": {"requests": HALF, "limits": HALF}}]}
    status = {"containerStatuses": [{"name": "a", "containerID": "containerd://abc"}]}
    pod = read_pod({"metadata": metadata, "spec": spec | more, "status": status})
    view = SimpleNamespace(pods=SimpleNamespace(items={pod.uid: pod}), nodes=SimpleNamespace(items={}))
    whole, own = (write_cgroup(tmp_path, pod.uid, each) for each in (None, "abc"))

    Limiter(view, Cgroups(tmp_path)).step()

    assert (limits_in(whole), limits_in(own)["memory.max"]) == (UNLIMITED, str(2 * GIB))


def test_on_version_1_a_pod_that_is_over_its_limit_already_is_held_to_what_it_has(tmp_path, monkeypatch):
    for name in (
        "cpu/cpu.shares",
        "cpu/cpu.cfs_period_us",
        "cpu/cpu.cfs_quota_us",
        "memory/memory.usage_in_bytes",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(str(GIB))
    (limit := tmp_path / "memory/memory.limit_in_bytes").write_text(str(2**62))

    def as_the_kernel(path, text):
        if path == limit and int(text) < GIB:
            raise OSError(errno.EBUSY, "busy")
        path.write_bytes(text.encode())

    monkeypatch.setattr(Path, "write_text", as_the_kernel)
    with pytest.raises(ValueError, match="is held to what it has"):
        Cgroups(tmp_path).limit(Path(), Limits(2, 1000, 4096))

    assert int(limit.read_text()) == GIB + cgroups.PAGE
