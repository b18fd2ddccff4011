import json
import re
from pathlib import Path

import pytest

from nexus.catalog.files import read_file
from nexus.catalog.manifests import read_manifest
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import InvalidRequest
from nexus.placement.facts import requests_of
from nexus.templates.jobs.reserved import items_named_by
from nexus.templates.pods.merging import merged
from tests.rules.templates.test_job import configure, job_of
from tests.support.cluster.control_plane import PACKAGES
from tests.support.manifests import RESTRICTED, asking, template, workgroup
from tests.support.programs import conda, run

SIDECAR = {"name": "proxy", "image": "proxy:1"}


def with_pod(spec=None, name="a", *, metadata=None, **fields):
    pod = {"spec": spec or {}} | ({"metadata": metadata} if metadata else {})
    return template(name, dispatch={"podTemplate": pod} | fields.pop("dispatch", {}), **fields)


def ours(**fields):
    return {"containers": [{"name": "algorithm", **fields}]}


def pod_of(*manifests, overrides=None):
    return job_of(configure("a", overrides, *manifests))["spec"]["template"]


@pytest.mark.slow
def test_parts_are_merged_as_kubectl_merges_them():
    def container(name, **fields):
        return {"name": name, "image": "i", **fields}

    base = {
        "containers": [
            container(
                "algorithm",
                args=["a", "b"],
                env=[{"name": "A", "value": "1"}, {"name": "B", "value": "2"}],
                volumeMounts=[{"name": "x", "mountPath": "/x"}],
                securityContext={"runAsUser": 1, "capabilities": {"drop": ["CHOWN"]}},
            )
        ],
        "volumes": [{"name": "x", "emptyDir": {}}],
        "nodeSelector": {"a": "1", "b": "1"},
        "imagePullSecrets": [{"name": "first"}],
    }
    patch = {
        "containers": [
            container(
                "algorithm",
                args=["c"],
                env=[{"name": "B", "value": "3"}, {"name": "C", "value": "4"}],
                volumeMounts=[
                    {"name": "x", "mountPath": "/x", "readOnly": True},
                    {"name": "z", "mountPath": "/z"},
                ],
                securityContext={"runAsGroup": 2, "capabilities": {"drop": ["ALL"]}},
            ),
            container("proxy"),
        ],
        "volumes": [{"name": "z", "emptyDir": {"medium": "Memory"}}],
        "nodeSelector": {"b": "2"},
        "imagePullSecrets": [{"name": "second"}],
    }
    pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": base})
    command = ["patch", "--local", "-f-", "-o", "json", "-p", json.dumps({"spec": patch})]

    theirs = run(
        conda("kubernetes", *PACKAGES) / "kubectl", *command, input=pod, env={"KUBECONFIG": "/dev/null"}
    )

    def in_order(value):
        if isinstance(value, list):
            return sorted(map(in_order, value), key=lambda each: json.dumps(each, sort_keys=True))
        return {name: in_order(each) for name, each in value.items()} if isinstance(value, dict) else value

    assert in_order(merged(base, patch)) == in_order(json.loads(theirs)["spec"])


def test_the_workgroup_wins_and_no_requirement_is_lost():
    def requiring(key):
        terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]}]
        return {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        }

    own = {"securityContext": {"runAsUser": 0, "fsGroup": 7}, "affinity": requiring("ssd")}
    own |= {"tolerations": [{"key": "spot", "operator": "Exists"}]}
    pool = workgroup("pool", "east", podTemplate=RESTRICTED, affinity=requiring("gpu"))
    pool["spec"]["tolerations"] = [{"key": "gpu", "operator": "Exists"}]

    pod = pod_of(with_pod(own, metadata={"labels": {"team": "x"}}, workgroup="pool"), pool)

    spec, (container,) = pod["spec"], pod["spec"]["containers"]
    assert (spec["securityContext"]["runAsUser"], spec["securityContext"]["fsGroup"]) == (1000, 7)
    assert sorted(each["key"] for each in spec["tolerations"]) == ["gpu", "spot"]
    (required,) = spec["affinity"]["nodeAffinity"].values()
    (term,) = required["nodeSelectorTerms"]
    assert sorted(each["key"] for each in term["matchExpressions"]) == ["gpu", "ssd"]
    assert (container["name"], container["securityContext"]["allowPrivilegeEscalation"]) == ("run", False)
    assert (pod["metadata"]["labels"]["team"], pod["metadata"]["labels"]["nexus.runs/run-id"]) == ("x", "run")


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"restartPolicy": "Always"}, "restartPolicy"),
        ({"activeDeadlineSeconds": 5}, "activeDeadlineSeconds"),
        ({"nodeName": "n1"}, "nodeName"),
        ({"initContainers": [SIDECAR | {"restartPolicy": "always"}]}, "initContainers[0].restartPolicy"),
        ({"containers": [SIDECAR | {"restartPolicy": "Always"}]}, "containers[0].restartPolicy"),
        ({"volumes": [{"name": "v", "emptyDir": {"medium": "memory"}}]}, "volumes[0].emptyDir.medium"),
        ({"securityContext": {"seccompProfile": {"type": "default"}}}, "securityContext.seccompProfile.type"),
        ({"tolerations": [{"operator": "Equals"}]}, "tolerations[0].operator"),
        (
            {"containers": [SIDECAR | {"resources": {"limits": {"memroy": "1"}}}]},
            "containers[0].resources.limits.memroy",
        ),
        (
            {"containers": [SIDECAR | {"resources": {"limits": {"cpu": 1}, "requests": {"cpu": 2}}}]},
            "containers[0].resources.requests.cpu",
        ),
        ({"hostNetwork": True}, "hostNetwork"),
        ({"hostPID": True}, "hostPID"),
        ({"securityContxt": {}}, "securityContxt"),
        ({"securityContext": {"runAsUser": "root"}}, "securityContext.runAsUser"),
        ({"nodeSelector": {"a": "b c"}}, "nodeSelector.a"),
        ({"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}, "volumes[0].hostPath"),
        ({"volumes": [{"name": "v", "emptyDir": {"sizeLimit": "4GB"}}]}, "volumes[0].emptyDir.sizeLimit"),
        ({"volumes": [{"name": "v"}, {"name": "v"}]}, "volumes"),
        (ours(image="other"), "containers[0].image"),
        (ours(command=["true"]), "containers[0].command"),
        (ours(resources={"limits": {"cpu": "9"}}), "containers[0].resources"),
        (ours(env=[{"name": "NEXUS_URL", "value": "x"}]), "containers[0].env[0].name"),
        (ours(volumeMounts=[{"name": "absent", "mountPath": "/a"}]), "containers[0].volumeMounts[0].name"),
        (ours(securityContext={"privileged": True}), "containers[0].securityContext.privileged"),
        (
            ours(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}),
            "containers[0].securityContext.capabilities.add",
        ),
        ({"containers": [{"name": "main"}]}, "containers[0].image"),
        ({"initContainers": [SIDECAR | {"name": "algorithm"}]}, "initContainers[0].name"),
        (
            {"initContainers": [SIDECAR | {"resources": {"limits": {"cpu": "much"}}}]},
            "initContainers[0].resources.limits.cpu",
        ),
    ],
)
def test_a_mistake_is_refused_by_its_field(spec, field):
    manifests = [with_pod(spec), workgroup("pool", "east", podTemplate={"spec": spec})]

    snapshot = CatalogSnapshot(read_manifest(each, "test", "forbid") for each in manifests)

    assert (snapshot.templates, snapshot.workgroups) == ({}, {})
    assert sorted(each.field for each in snapshot.problems) == [
        f"spec.dispatch.podTemplate.spec.{field}",
        f"spec.podTemplate.spec.{field}",
    ]


@pytest.mark.parametrize("label", ["nexus.runs/queue", "job-name", "app.kubernetes.io/name"])
def test_a_pod_cannot_pass_for_another(label):
    (problem,) = CatalogSnapshot(
        [read_manifest(with_pod(metadata={"labels": {label: "nexus"}}), "test", "forbid")]
    ).problems

    assert problem.field == f"spec.dispatch.podTemplate.metadata.labels.{label}"


def test_added_containers_count_as_kubernetes_counts_them():
    def requesting(name, cpu, memory, **more):
        return {"name": name, "image": "i", "resources": {"requests": {"cpu": cpu, "memory": memory}}, **more}

    spec = {
        "containers": [requesting("beside", "100m", "100Mi")],
        "initContainers": [
            requesting("sidecar", "200m", "200Mi", restartPolicy="Always"),
            requesting("first", "3", "1Mi"),
        ],
    }

    configuration = configure("a", None, with_pod(spec, computeResources=asking(1, "1000Mi")))

    requests = requests_of(configuration)
    assert (requests["cpu"], requests["memory"]) == (3200, 1300 * 2**20)


def test_all_that_it_names_is_synced_and_is_checked_against_what_is_reserved():
    variable = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "keyed", "key": "a"}}}
    spec = {
        "serviceAccountName": "account",
        "imagePullSecrets": [{"name": "pull"}],
        "initContainers": [SIDECAR | {"env": [variable], "envFrom": [{"configMapRef": {"name": "tuning"}}]}],
        "volumes": [
            {"name": "a", "secret": {"secretName": "mounted"}},
            {"name": "b", "projected": {"sources": [{"secret": {"name": "projected"}}]}},
            {"name": "c", "csi": {"driver": "d", "nodePublishSecretRef": {"name": "published"}}},
            {"name": "d", "persistentVolumeClaim": {"claimName": "disk"}},
        ],
    }
    secrets = {f"Secret/{name}" for name in ("keyed", "pull", "mounted", "projected", "published")}

    for manifests in (
        [with_pod(spec)],
        [template("a", workgroup="p"), workgroup("p", "east", podTemplate={"spec": spec})],
    ):
        configuration = configure("a", None, *manifests)

        assert (set(configuration.needs), configuration.volume_claims) == (
            secrets | {"ConfigMap/tuning"},
            ["disk"],
        )
        assert items_named_by(job_of(configuration)) >= secrets | {
            "ServiceAccount/account",
            "PersistentVolumeClaim/disk",
        }


def test_a_request_cannot_switch_to_a_workgroup_that_may_hold_anothers_secrets():
    theirs = workgroup("theirs", "east", podTemplate={"spec": ours(envFrom=[{"secretRef": {"name": "s"}}])})

    with pytest.raises(InvalidRequest, match="only for the templates and the queues that name it"):
        pod_of(template("a"), theirs, overrides={"workgroupRef": {"name": "theirs"}})


def test_the_manuals_examples_load(tmp_path):
    page = (Path(__file__).parents[3] / "docs/how-to/customise-pods.md").read_text(encoding="utf-8")
    (path := tmp_path / "a.yaml").write_text("---\n".join(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)))

    snapshot = CatalogSnapshot(read_file(path))

    assert (list(snapshot.templates), snapshot.workgroups["restricted"].pod_template) == (
        ["train"],
        RESTRICTED,
    )
