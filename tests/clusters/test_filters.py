"""Our filters against the real kube-scheduler, on generated nodes and pods.

Each case has a node to itself, and a pod that selects only that node, so that all are judged at once.
"""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest

from nexus.kube.cluster import Cluster
from nexus.placement import Demand, ShardFacts
from nexus.placement.defaults import DEFAULT_POLICY
from nexus.placement.engine import Engine
from nexus.shards.kubernetes.nodes import NodeWatch
from tests.support.cluster.control_plane import kubernetes
from tests.support.processes import eventually

CASES = 300
PODS = "/api/v1/namespaces/nexus/pods"
KEYS, VALUES = ("a", "b"), ("1", "2", "x")
EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")
# These nodes have no kubelet, and the controllers will taint them for it at a time of their own.
OF_DEAD_NODES = [
    {"key": f"node.kubernetes.io/{name}", "operator": "Exists"} for name in ("not-ready", "unreachable")
]


class Generator(Random):
    def some(self, make, *counts):
        return [make() for _ in range(self.choice(counts))]

    def node(self, name):
        allocatable = {
            "cpu": self.choice(["2", "3500m", "8"]),
            "memory": self.choice(["2Gi", "4G"]),
            "pods": self.choice("299"),
        }
        allocatable |= self.choice([{}, {"nvidia.com/gpu": "1"}, {"nvidia.com/gpu": "2"}])
        taints = {
            (self.choice(KEYS), self.choice(EFFECTS)): self.choice(VALUES)
            for _ in range(self.choice([0, 0, 1, 2]))
        }
        return {
            "metadata": {"name": name, "labels": {"case": name, **dict(self.some(self.pair, 0, 2, 3))}},
            "spec": {
                "unschedulable": self.random() < 0.12,
                "taints": [
                    {"key": key, "effect": effect, "value": value} for (key, effect), value in taints.items()
                ],
            },
            "status": {"capacity": allocatable, "allocatable": allocatable},
        }

    def pair(self):
        return self.choice(KEYS), self.choice(VALUES)

    def workload(self):
        spec = {"containers": self.some(self.container, 1, 1, 2)}
        spec["initContainers"] = [
            each | self.choice([{}, {"restartPolicy": "Always"}])
            for each in self.some(self.container, 0, 0, 1, 2)
        ]
        return spec

    def container(self):
        stated = {
            "cpu": self.choice(["0", "500m", "1", "1500m"]),
            "memory": self.choice(["0", "512Mi", "1G"]),
        }
        gpus = {"nvidia.com/gpu": "1"} if self.random() < 0.12 else {}
        resources = self.choice([{"requests": stated, "limits": gpus}, {"limits": stated | gpus}, {}])
        return {"name": f"c{self.getrandbits(32)}", "image": "any", "resources": resources}

    def candidate(self, name):
        spec = self.workload() | {
            "nodeSelector": {"case": name, **dict(self.some(self.pair, 0, 0, 0, 0, 1))},
            "tolerations": [*OF_DEAD_NODES, *self.some(self.toleration, 0, 1, 2, 3)],
        }
        if terms := self.some(lambda: self.term(name), 0, 0, 1, 2):
            required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
            spec["affinity"] = {"nodeAffinity": required}
        return spec

    def toleration(self):
        key, value = self.pair()
        subject = self.choice(
            [
                {"key": key, "value": value},
                {"key": key, "operator": "Equal", "value": value},
                {"key": key, "operator": "Exists"},
                {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
                {"operator": "Exists"},
            ]
        )
        return subject | {"effect": self.choice(["", *EFFECTS])}

    def term(self, name):
        def by_name():
            return {
                "key": "metadata.name",
                "operator": self.choice(["In", "NotIn"]),
                "values": [self.choice([name, "other"])],
            }

        return {
            "matchExpressions": self.some(self.requirement, 0, 1, 1, 1, 2),
            "matchFields": self.some(by_name, 0, 0, 0, 1),
        }

    def requirement(self):
        operator = self.choice(["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
        values = {"In": self.sample(VALUES, 2), "NotIn": self.sample(VALUES, 1), "Gt": ["1"], "Lt": ["2"]}
        return {"key": self.choice(KEYS), "operator": operator, "values": values.get(operator, [])}


@pytest.mark.slow
def test_a_pod_is_bound_exactly_when_our_filters_pass_its_node():
    generate, names = Generator(1), [f"case-{number}" for number in range(CASES)]
    with (
        kubernetes(with_crds=False) as plane,
        closing(Cluster(plane.kubeconfig)) as api,
        ThreadPoolExecutor(8) as pool,
    ):

        def create(path, documents):
            return list(pool.map(lambda document: api.call("POST", path, body=document), documents))

        create("/api/v1/nodes", [generate.node(name) for name in names])
        tenants = [
            {
                "metadata": {"generateName": "tenant-"},
                "spec": each | {"nodeName": name, "tolerations": [{"operator": "Exists"}]},
            }
            for name in names
            for each in generate.some(generate.workload, 0, 0, 1, 2)
        ]
        for ended in create(PODS, tenants)[::4]:
            api.call(
                "PATCH", f"{PODS}/{ended['metadata']['name']}/status", body={"status": {"phase": "Succeeded"}}
            )
        with closing(NodeWatch(api, "", lambda: True)) as watch:
            nodes = {
                node.name: node for node in next(each for each in watch.reports() if each.is_whole).nodes
            }

        pods = create(
            PODS, [{"metadata": {"name": name}, "spec": generate.candidate(name)} for name in names]
        )
        theirs = eventually(lambda: len(verdicts := verdicts_of(plane, nodes)) == CASES and verdicts, 120)

    ours = {pod["metadata"]["name"]: refusing_filter(pod, nodes[pod["metadata"]["name"]]) for pod in pods}
    assert [
        (pod["spec"], nodes[name])
        for name, pod in zip(names, pods, strict=True)
        if theirs[name] == bool(ours[name])
    ] == []
    kinds = Counter(ours.values())
    assert all(
        kinds[each] >= 10
        for each in (None, "NodeUnschedulable", "TaintToleration", "NodeAffinity", "NodeResourcesFit")
    ), kinds


def refusing_filter(pod, node):
    engine = Engine(DEFAULT_POLICY)
    engine.show(ShardFacts("s"), [node], (), 0)
    (found,) = engine.score_shards(Demand.of_pod(pod["spec"]), ["s"])
    return None if found.best else found.rejections[0][0]


def verdicts_of(plane, names):
    """Whether each was bound, once the scheduler has said."""
    return {
        pod["metadata"]["name"]: condition["status"] == "True"
        for pod in json.loads(plane.get(PODS))["items"]
        for condition in pod["status"].get("conditions", ())
        if condition["type"] == "PodScheduled" and pod["metadata"]["name"] in names
    }
