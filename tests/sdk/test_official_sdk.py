"""The unmodified nexus-client-sdk, in an environment of its own, against a real server."""

import json
import shutil
from pathlib import Path

import pytest

from tests.server.conftest import write_templates
from tests.support.manifests import template, write_manifests
from tests.support.nexus import Server, clean_environment
from tests.support.programs import run, sdk_python

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
NO_TELEMETRY = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


@pytest.fixture(scope="module", params=["--no-auth", "--auth"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdk")
    variables = NO_TELEMETRY | {
        "NEXUS__CLIENT__RECEIVER": "http://127.0.0.1:1",  # As a manifest written for another server has it.
        "NEXUS__RUNTIME__ALGORITHM": "algorithm.Average",
        "NEXUS__RUNTIME__PAYLOAD__TYPE_NAME": "algorithm.Numbers",
        "NEXUS__RESULT__STORAGE_CLIENT_CLASS": "adapta.storage.blob.local_storage_client.LocalStorageClient",
        "NEXUS__RESULT__OUTPUT_PATH": f"file://{folder}/results",
    }
    average = template(
        "average",
        command=f"{sdk_python()} algorithm.py",
        args=["--sas-uri=%s", "--request-id=%s"],
        runtimeEnvironment={"environmentVariables": [{"name": k, "value": v} for k, v in variables.items()]},
    )
    variables = NO_TELEMETRY | {
        "NEXUS__RECEIVER_URL": "http://127.0.0.1:1",
        "NEXUS__STORAGE_CLIENT_CLASS": "adapta.storage.blob.local_storage_client.LocalStorageClient",
        "NEXUS__ALGORITHM_OUTPUT_PATH": f"file://{folder}/results",
        "NEXUS__METRICS_PROVIDER_CLASS": "adapta.metrics.providers.void_provider.VoidMetricsProvider",
        "NEXUS__METRICS_PROVIDER_CONFIGURATION": '{"init_args": {}}',
    }
    older = template(
        "older",
        command=f"{sdk_python('older-requirements.txt')} older_algorithm.py",
        args=["--sas-uri=%s", "--request-id=%s"],
        runtimeEnvironment={"environmentVariables": [{"name": k, "value": v} for k, v in variables.items()]},
    )
    templates = write_manifests(write_templates(folder / "templates"), average, older)
    for name in ("algorithm.py", "older_algorithm.py"):
        shutil.copy(HERE / name, templates)
    with Server(
        folder, "--templates", templates, "--local-slots", 20, "--max-body-size", "1MB", request.param
    ) as server:
        server.token = server.sign_in() if request.param == "--auth" else ""
        yield server


@pytest.fixture(scope="module")
def answers(server):
    output = server.folder / "answers.json"
    run(
        sdk_python(),
        HERE / "calls.py",
        f"{server.url}/",
        output,
        server.token,
        env=clean_environment(**NO_TELEMETRY),
        timeout=300,
    )
    return json.loads(output.read_text())


def test_create_run_and_await_run(answers, server):
    result = answers["create_and_await"]

    assert (result["status"], result["verdicts"]) == ("COMPLETED", [True, True])
    assert server.http.get(result["result_uri"]).json() == {"big": 2**70, "nothing": None}
    assert answers["failure"]["run_error_message"].startswith("Algorithm encountered a fatal error")


def test_get_request_metadata_with_every_template_field_and_override(answers, server):
    metadata = answers["metadata"]

    assert (metadata["lifecycle_stage"], metadata["tag"], metadata["api_version"]) == (
        "COMPLETED",
        "described",
        "1.2",
    )
    applied = server.http.get(f"/algorithm/v1/metadata/new-form/requests/{metadata['id']}").json()[
        "applied_configuration"
    ]
    resources, environment = applied["computeResources"], applied["runtimeEnvironment"]
    assert (applied["container"]["versionTag"], applied["workgroupRef"]["name"]) == ("9.9", "other-pool")
    assert (resources["limits"], resources["requests"]) == (
        {"cpu": "3", "memory": "3Gi"},
        {"cpu": "1", "memory": "2304Mi"},  # The template requests three quarters of its limit.
    )
    assert (environment["deadlineSeconds"], environment["maximumRetries"]) == (77, 4)


def test_get_run_results_and_await_tagged(answers):
    found = answers["tags"]

    assert sorted(found["all"]) == sorted(found["ids"])
    assert (found["filtered"], found["latest"], found["unused"]) == (found["ids"][:1], found["ids"][2:], [])


def test_cancel_run_and_get_run_result(answers):
    outcomes = [(result["status"], result["run_error_message"]) for result in answers["cancel"]]

    assert outcomes == [("CANCELLED", "Cancelled by 'planner'")] * 3


def test_complete_run_and_check_run(answers):
    success, failure = answers["report"]

    assert success["checks"] == failure["checks"] == [False, True]
    assert (success["status"], success["result_uri"]) == ("COMPLETED", "/results/r.json")
    assert (failure["status"], "boom" in failure["run_error_message"]) == ("FAILED", True)


def test_errors_reach_the_caller_and_crash_nothing(answers):
    errors = answers["errors"]

    assert {name: kind for name, (kind, _) in errors.items()} == {
        "algorithm": "BadRequestError",
        "metadata": "BadRequestError",
        "cancel": "SdkError",
        "size": "BadRequestError",
    }
    assert "Did you mean 'echo'" in errors["algorithm"][1]
    assert "limit of 1,000,000 bytes" in errors["size"][1]


def test_a_client_without_a_token_is_refused_if_the_server_demands_one(answers, server):
    assert (answers["stranger"] or [None])[0] == ("UnauthorizedError" if server.token else None)


def test_the_async_clients(answers):
    assert answers["asynchronous"] == {
        "create_and_await": "COMPLETED",
        "await_run": "/results/async.json",
        "get_request_metadata": "async",
        "get_run_results": ["COMPLETED"],
        "await_tagged": ["COMPLETED"],
    }


def test_an_algorithm_built_on_the_sdk_runs_to_a_result_or_to_its_error(server):
    ids = [server.submit("average", {"values": values}) for values in ([1, 2, 6], [])]

    good, bad = map(server.finished, ids)

    assert good["stage"] == "COMPLETED", good
    assert json.loads(Path(good["resultUri"]).read_text()) == [{"mean": 3}]
    assert (bad["stage"], "ZeroDivisionError" in bad["error"]["cause"]) == ("FAILED", True)


def test_an_algorithm_on_an_older_sdk_submits_a_child_and_reports(server):
    run = server.finished(server.submit("older", {"child": "echo"}))

    assert (run["stage"], Path(run["resultUri"] or "").is_file()) == ("COMPLETED", True), run
    (child,) = server.runs(parent=run["id"])
    assert (json.loads(server.result(child["id"])), child["spawnedBy"]) == ({"n": 1}, run["id"])
