import re

import pytest
import yaml
from kubernetes.client import V1Affinity, V1EnvFromSource, V1EnvVar, V1Toleration, V1VolumeMount

from nexus.templates.models import QueueSpec, ScheduleSpec, TemplateSpec, WorkgroupSpec
from tests.support.cluster.api_server import ApiError
from tests.support.cluster.control_plane import CRDS, kubernetes
from tests.support.cluster.faults import FaultProxy
from tests.support.cluster.namespace import Namespace
from tests.support.manifests import queue, schedule, template, workgroup
from tests.support.nexus import Server, nexus
from tests.support.processes import eventually


def fields_of(schema, definitions):
    for option in schema.get("anyOf", [schema]):
        option = option.get("items", option)
        resolved = definitions[option["$ref"].rpartition("/")[2]] if "$ref" in option else option
        for name, child in resolved.get("properties", {}).items():
            yield name
            yield from (f"{name}.{path}" for path in fields_of(child, definitions))


@pytest.mark.parametrize(
    ("plural", "model"),
    [
        ("nexusalgorithmtemplates", TemplateSpec),
        ("nexusalgorithmworkgroups", WorkgroupSpec),
        ("queues", QueueSpec),
        ("schedules", ScheduleSpec),
    ],
)
def test_a_cluster_would_prune_no_field_that_we_read(plural, model):
    (version,) = yaml.safe_load((CRDS / f"{plural}.yaml").read_text())["spec"]["versions"]
    ours = model.model_json_schema()

    declared = set(fields_of(version["schema"]["openAPIV3Schema"]["properties"]["spec"], {}))

    own = {path for path in declared if not re.search(r"(affinity|tolerations|Variables)\.", path)}
    assert own - {"payloadConfiguration.payloadSerialization"} == set(fields_of(ours, ours.get("$defs")))


@pytest.mark.parametrize(
    ("plural", "path", "model"),
    [
        ("nexusalgorithmtemplates", "runtimeEnvironment.environmentVariables", V1EnvVar),
        ("nexusalgorithmtemplates", "runtimeEnvironment.mappedEnvironmentVariables", V1EnvFromSource),
        ("nexusalgorithmtemplates", "runtimeEnvironment.storageMounts", V1VolumeMount),
        ("nexusalgorithmworkgroups", "tolerations", V1Toleration),
        ("nexusalgorithmworkgroups", "affinity", V1Affinity),
    ],
)
def test_a_cluster_knows_the_same_fields_of_a_pod_as_a_folder(plural, path, model):
    (version,) = yaml.safe_load((CRDS / f"{plural}.yaml").read_text())["spec"]["versions"]
    declared, theirs = version["schema"]["openAPIV3Schema"], model.model_json_schema()
    for step in ("spec", *path.split(".")):
        declared = declared["properties"][step]

    assert set(fields_of(declared.get("additionalProperties", declared), {})) == set(
        fields_of(theirs, theirs.get("$defs"))
    )


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (template("a", command=" python"), "must start with a program's name"),
        (template("a", deadline=0), "deadlineSeconds"),
        (template("a", fatal=[-1]), "fatalExitCodes"),
        (template("a", computeResources={"limits": {"memory": "4GB"}}), "limits.memory"),
        (template("a", payloadConfiguration={"payloadValidFor": "2d"}), "payloadValidFor"),
        (template("a", runtimeEnvironment={"secretFileMounts": {"a": {"name": "a"}}}), "mountPath"),
        (queue("a", weight=0), "spec.weight"),
        (queue("a", quota={"memory": "4GB"}), "quota.memory"),
        (schedule("a", "b", overlap="never"), "spec.overlap"),
        (workgroup("a"), "either cluster or clusters"),
        (workgroup("a", "east", clusters=["west"]), "either cluster or clusters"),
    ],
)
def test_the_cluster_refuses_what_we_could_not_run(control_plane, manifest, cause):
    with pytest.raises(ApiError, match=f"is invalid(?s:.*){cause}"):
        control_plane.apply(manifest)


def test_a_schedule_is_followed_as_a_resource(control_plane, tmp_path):
    home = Namespace(control_plane, "scheduling")
    nightly = schedule("nightly", "plain", timeZone="Europe/Copenhagen", parameters={"a": {"b": [1, None]}})
    home.apply(template("plain"), nightly, schedule("slip", "plain", timeZone="Copenhagen"))

    with Server(tmp_path, "--kubeconfig", control_plane.kubeconfig, "--namespace", "scheduling") as server:
        run_id = eventually(lambda: server.http.post("/api/v1/schedules/nightly/run").json().get("id"))
        assert server.get(run_id)["parameters"] == {"a": {"b": [1, None]}}
        assert "Did you mean 'Europe/Copenhagen'" in server.cli("schedule", "list").stderr

        home.kubectl("delete", "nexusschedule", "nightly")
        eventually(lambda: server.http.get("/api/v1/schedules/nightly").status_code == 404)


def as_upstream_has_it(crd):
    """Without our fields, rules and columns, and with its stricter conditions."""
    (version,) = crd["spec"]["versions"]
    del version["additionalPrinterColumns"]
    spec, status = version["schema"]["openAPIV3Schema"]["properties"].values()
    spec.pop("x-kubernetes-validations", None)
    spec["properties"] = {
        name: each for name, each in spec["properties"].items() if name not in ("dispatch", "clusters")
    }
    condition = status["properties"]["conditions"]["items"]
    condition["required"] += ["lastTransitionTime", "message", "reason"]
    condition["properties"]["reason"]["pattern"] = "^[A-Za-z]+$"
    return crd


@pytest.mark.parametrize("role", ["holds the templates", "is the shard"])
def test_nexus_works_with_a_cluster_whose_crds_lack_our_additions(control_plane, older, tmp_path, role):
    name = role.replace(" ", "-")
    ours, theirs = Namespace(control_plane, name), Namespace(older, name)
    home, shard = (theirs, ours) if role == "holds the templates" else (ours, theirs)
    additions = {} if home is theirs else {"dispatch": {"allowedOverrides": ["image"]}}
    home.apply(workgroup("pool", "east"), template("plain", workgroup="pool", **additions))

    with FaultProxy(shard.cluster) as proxy:
        proxy.write_kubeconfig(tmp_path / "shards/east.kubeconfig")
        flags = [
            "--kubeconfig",
            home.cluster.kubeconfig,
            "--shards",
            tmp_path / "shards",
            "--namespace",
            name,
        ]
        with Server(tmp_path, *flags) as server:
            home.status("plain", Ready="AlgorithmReady", Synced="Synced")
            server.reason_mentions(server.submit("plain"), "Its Job is waiting to start on shard east")
            doctor = nexus("doctor", "--data", server.data, *flags)

    assert ("lack our additions" in doctor.stdout) == (home is theirs), doctor.stdout
    assert [
        call.method for call in proxy.calls if "algorithmtemplates" in call.path and call.method != "GET"
    ] == ["POST"]


@pytest.fixture(scope="module")
def older():
    with kubernetes(with_crds=False) as cluster:
        paths = CRDS.glob("nexusalgorithm*")
        cluster.apply(*(as_upstream_has_it(yaml.safe_load(path.read_text())) for path in paths))
        cluster.kubectl("wait", "--for=condition=Established", "crds", "--all")
        yield cluster
