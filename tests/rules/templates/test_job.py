import json
import re

import pytest
from kubernetes.client.models.v1_job import V1Job

from nexus.catalog.files import read_file
from nexus.catalog.manifests import read_manifest
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import InvalidRequest
from nexus.runs.records import AttemptId, Parent
from nexus.templates.configuration import Configuration
from nexus.templates.jobs.render import Access, JobDetails, OwnerJob, render_job
from tests.support.manifests import UPSTREAM_STYLE, template, workgroup

ACCESS = Access("http://server", "http://payload", "http://result", "http://receiver", "secret")


def configure(algorithm, overrides=None, *extra):
    entries = [*read_file(UPSTREAM_STYLE), *(read_manifest(each, "test", "forbid") for each in extra)]
    return CatalogSnapshot(entries).configuration(algorithm, overrides and json.dumps(overrides).encode())


def job_of(configuration, number=1, **details):
    stored = Configuration.from_document(configuration.document)
    return render_job(stored, JobDetails("ours", AttemptId("run", number), "east", **details), ACCESS)


def container_of(configuration):
    return job_of(configuration)["spec"]["template"]["spec"]["containers"][0]


def test_every_field_of_a_template_reaches_the_job():
    job = job_of(configure("new-form"), parent=Parent("root", "p"), owner=OwnerJob("p", "uid"))

    V1Job.model_validate(job)
    pod = job["spec"].pop("template")
    labels = {
        "science.sneaksanddata.com/algorithm-template-name": "new-form",
        "science.sneaksanddata.com/nexus-component": "algorithm-run",
        "science.sneaksanddata.com/nexus-version": "0.2.0-python",
        "nexus.runs/installation": "ours",
        "nexus.runs/run-id": "run",
        "nexus.runs/attempt": "1",
        "nexus.runs/queue": "default",
        "nexus.runs/algorithm": "new-form",
    }
    assert pod["metadata"] == {"labels": labels, "annotations": {"example.test/owner": "pricing"}}
    assert job["metadata"] == pod["metadata"] | {
        "name": "run",
        "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "p", "uid": "uid"}],
    }
    of_ours = {"containerName": "run", "operator": "In"}
    assert job["spec"] == {
        "backoffLimit": 3,
        "activeDeadlineSeconds": 900,
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {"action": "FailJob", "onExitCodes": of_ours | {"values": [2, 137]}},
                {"action": "Ignore", "onExitCodes": of_ours | {"values": [75]}},
            ]
        },
    }
    (container,) = pod["spec"].pop("containers")
    assert "nodeAffinity" in pod["spec"].pop("affinity")
    assert pod["spec"] == {
        "restartPolicy": "Never",
        "enableServiceLinks": False,
        "serviceAccountName": "pricer",
        "tolerations": [{"key": "example.test/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        "volumes": [
            {"name": "dsdsocket", "hostPath": {"path": "/var/run/datadog/"}},
            {"name": "lists", "configMap": {"name": "price-lists"}},
            {"name": "certificate", "secret": {"secretName": "client-certificate"}},
            {"name": "work", "emptyDir": {}},
            {"name": "models", "persistentVolumeClaim": {"claimName": "shared-models"}},
        ],
    }
    assert [(variable["name"], variable.get("value")) for variable in container.pop("env")] == [
        ("NEXUS__ALGORITHM_NAME", "new-form"),
        ("NEXUS__SHARD_NAME", "east"),
        ("NEXUS__PARENT_REQUEST_ID", "p"),
        ("NEXUS__PARENT_ALGORITHM_NAME", "root"),
        ("NEXUS_RUN_ID", "run"),
        ("NEXUS_ATTEMPT", "1"),
        ("NEXUS_PAYLOAD_URL", "http://payload"),
        ("NEXUS_RESULT_URL", "http://result"),
        ("NEXUS_FILES_URL", "http://receiver/files"),
        ("NEXUS_CHECKPOINT_URL", "http://receiver/checkpoint"),
        ("NEXUS_REPORT_URL", "http://receiver/reports"),
        ("NEXUS_URL", "http://server"),
        ("NEXUS_TOKEN", "secret"),
        ("NEXUS__CLIENT__RECEIVER", "http://receiver"),
        ("NEXUS__CLIENT__SCHEDULER", "http://server"),
        ("NEXUS__CLIENT__SCHEDULER_ACCESS_TOKEN", "secret"),
        ("NEXUS__RECEIVER_URL", "http://receiver"),
        ("NEXUS__SCHEDULER_URL", "http://receiver"),
        ("PASSWORD", None),
        ("PYTHONUNBUFFERED", "1"),
    ]
    mounted = [mount["mountPath"] for mount in container.pop("volumeMounts")]
    assert mounted == ["/var/run/datadog", "/etc/lists", "/etc/tls", "/work-area", "/models"]
    assert container == {
        "name": "run",
        "image": "example.test/team/pricing:3.10",
        "imagePullPolicy": "IfNotPresent",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "command": ["python", "-u"],
        "args": ["main.py", "--sas-uri=http://payload", "--request-id=run", "--format=%s"],
        "envFrom": [{"configMapRef": {"name": "tuning"}}],
        "resources": {
            "limits": {"cpu": "8", "memory": "16Gi", "nvidia.com/gpu": "2"},
            "requests": {"cpu": "2500m", "memory": "12Gi", "nvidia.com/gpu": "2"},
        },
    }


def test_a_later_attempt_has_its_number_in_its_jobs_name():
    assert job_of(configure("old-form"), number=2)["metadata"]["name"] == "run-2"


@pytest.mark.parametrize(
    ("quota", "cpu"), [(None, "200m"), ("0.25", "500m"), ("0.00126", "3m"), ("much", "200m"), ("NaN", "200m")]
)
def test_the_cpu_request_is_a_share_of_the_limit(quota, cpu):
    resources = {"cpuLimit": 2, "memoryLimit": "1Gi", "defaultResourceQuota": quota}

    container = container_of(configure("a", None, template("a", computeResources=resources)))

    assert container["resources"]["requests"] == {"cpu": cpu, "memory": "1Gi"}


def test_long_names_give_valid_and_distinct_labels():
    names = ["x" * 100 + end for end in "ab"]

    labels = [job_of(configure(name, None, template(name)))["metadata"]["labels"] for name in names]

    first, second = (each["science.sneaksanddata.com/algorithm-template-name"] for each in labels)
    assert first != second
    assert re.fullmatch(r"\w[\w.-]{0,61}\w", first)


@pytest.mark.parametrize(
    ("algorithm", "override", "limits", "requests"),
    [
        ("old-form", {"limits": {"cpu": "4", "memory": "2Gi"}}, ("4", "2Gi"), ("400m", "2Gi")),
        ("old-form", {"limits": {"memory": "2Gi"}}, ("2", "2Gi"), ("200m", "2Gi")),
        ("old-form", {"cpuLimit": "3", "memoryLimit": ""}, ("3", "512Mi"), ("300m", "512Mi")),
        ("old-form", {"requests": {"cpu": 1}}, ("2", "512Mi"), ("1", "512Mi")),
        ("new-form", {"cpuLimit": "3"}, ("8", "16Gi"), ("2500m", "12Gi")),
        ("new-form", {"limits": {"cpu": "4", "memory": "2Gi"}}, ("4", "2Gi"), ("2500m", "2Gi")),
        ("new-form", {"requests": {"cpu": "3", "memory": "13Gi"}}, ("8", "16Gi"), ("3", "13Gi")),
    ],
)
def test_resource_overrides_apply_over_either_form(algorithm, override, limits, requests):
    resources = container_of(configure(algorithm, {"computeResources": override}))["resources"]

    assert [(each["cpu"], each["memory"]) for each in resources.values()] == [limits, requests]


def test_version_limits_and_workgroup_can_be_overridden():
    overrides = {
        "container": {"versionTag": "4.0"},
        "runtimeEnvironment": {"deadlineSeconds": 5, "maximumRetries": 0},
        "workgroupRef": {"name": "other"},
    }

    configuration = configure("new-form", overrides, workgroup("other", "west"))

    job = job_of(configuration)["spec"]
    assert (job["activeDeadlineSeconds"], job["backoffLimit"], configuration.shards) == (5, 0, ("west",))
    assert container_of(configuration)["image"].endswith(":4.0")
    assert "tolerations" not in job["template"]["spec"]


def test_other_overrides_are_ignored():
    overrides = {
        "container": {"serviceAccountName": "admin", "image": "pricing"},
        "command": "rm",
        "computeResources": {"customResources": {"nvidia.com/gpu": "8"}, "limits": {"nvidia.com/gpu": "8"}},
        "runtimeEnvironment": {"environmentVariables": [{"name": "A"}]},
        "dispatch": {"allowedOverrides": ["image"]},
    }

    assert configure("new-form", overrides).spec == configure("new-form").spec


@pytest.mark.parametrize(("field", "other"), [("image", "registry"), ("registry", "image")])
def test_another_image_needs_the_templates_permission(field, other):
    permissive = template("a", dispatch={"allowedOverrides": [field]})

    assert (
        "elsewhere" in container_of(configure("a", {"container": {field: "elsewhere"}}, permissive))["image"]
    )
    with pytest.raises(InvalidRequest, match=rf"`{other}` in `spec.dispatch.allowedOverrides`"):
        configure("a", {"container": {other: "elsewhere"}}, permissive)


def test_a_version_cannot_smuggle_in_another_image():
    with pytest.raises(InvalidRequest, match="not an image tag"):
        configure("old-form", {"container": {"versionTag": "5000/other:1"}})


def test_a_request_above_the_limit_is_refused():
    with pytest.raises(InvalidRequest, match=r"requests\.cpu`: 3 is above the limit of 2"):
        configure("old-form", {"computeResources": {"requests": {"cpu": "3"}}})


def test_the_shape_ignores_spelling_and_small_differences():
    def shape(cpu):
        return configure("old-form", {"computeResources": {"requests": {"cpu": cpu}}}).shape

    assert shape("1") == shape("1000m") == shape("999m") != shape("2")
