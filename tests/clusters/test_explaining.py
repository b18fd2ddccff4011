"""How runs end on a real node."""

import json
import signal
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from nexus.runs.outcomes import LAUNCH_FAILED, LIMIT_EXCEEDED, START_FAILED
from tests.clusters.conftest import FETCH, RETURN
from tests.support.manifests import IMAGE, STOPS_WHEN_ASKED, template
from tests.support.processes import eventually

SMALL = {"limits": {"cpu": "1", "memory": "24Mi"}}
GREEDY = "echo eating; exec awk 'BEGIN { s = \"x\"; while (1) s = s s }'"


def eastern(name, script="true", **spec):
    return template(name, script, workgroup="east-pool", **spec)


def endings(server, *names):
    return endings_of(server, {name: server.submit(name) for name in names})


def endings_of(server, ids_by_name):
    runs = {name: server.finished(run_id) for name, run_id in ids_by_name.items()}
    return {name: run | (run["error"] or {}) for name, run in runs.items()}


def assert_ending(run, stage, cause, kind, *details):
    assert (run["stage"], run["kind"], run["cause"][: len(cause)]) == (stage, kind, cause), run
    assert [words for words in details if words not in run["details"]] == [], run["details"]


def test_each_way_for_a_container_to_end_is_named_with_its_particulars(start_fleet, cluster):
    cluster.apply(
        eastern("greedy", GREEDY, computeResources=SMALL),
        eastern("killed", "exit 137", computeResources=SMALL),
        eastern("transient", "exit 75", transient=[75]),
        eastern("vast", computeResources={"limits": {"cpu": "9999"}}),
    )
    server = start_fleet(autoscaled=True)
    ids = {
        name: server.submit(name) for name in ("greedy", "killed", "transient", "vast", "fatal", "overdue")
    }

    # First, since Kubernetes starts its next pod 10 s later.
    eventually(lambda: any("code 75" in each for each in server.messages(ids["transient"])), 90)
    cluster.bring_deadline_forward(ids["transient"])
    server.started(ids["overdue"])
    eventually(lambda: "still going" in cluster.kubectl("logs", f"job/{ids['overdue']}"))
    server.reason_mentions(ids["vast"], "Insufficient cpu")
    for name in ("vast", "overdue"):
        cluster.bring_deadline_forward(ids[name])
    runs = endings_of(server, ids)

    exceeded = "DEADLINE_EXCEEDED", LIMIT_EXCEEDED
    container = f"Container {runs['greedy']['id']}"
    assert_ending(
        runs["greedy"],
        "FAILED",
        "It ran out of memory.",
        "out-of-memory",
        container,
        "code 137",
        "limit is 24Mi",
        "eating",
    )
    assert_ending(
        runs["killed"],
        "FAILED",
        "The algorithm exited with code 137.",
        "retries-used-up",
        "code 137",
        "maximumRetries is 0",
    )
    assert "memory" not in runs["killed"]["cause"] + runs["killed"]["details"]
    assert_ending(runs["transient"], *exceeded, "transient-exit", "code 75", "deadlineSeconds is 1")
    assert_ending(runs["vast"], *exceeded, "unschedulable", "Insufficient cpu")
    assert_ending(runs["fatal"], "FAILED", "The algorithm exited with code 3.", "fatal-exit", "code 3")
    assert_ending(runs["overdue"], *exceeded, "deadline", "deadlineSeconds is 1", "still going")


@pytest.mark.parametrize("flags", [[], ["--no-sync"]], ids=["sync", "no-sync"])
def test_a_container_that_cannot_start_fails_after_the_grace_and_quotes_the_cluster(
    start_fleet, cluster, flags
):
    def with_environment(name, **environment):
        return eastern(name, runtimeEnvironment=environment)

    cluster.apply(
        eastern("no-image", container=IMAGE | {"image": "absent"}),
        eastern("no-account", container=IMAGE | {"serviceAccountName": "absent"}),
        with_environment("no-secret", mappedEnvironmentVariables=[{"secretRef": {"name": "absent"}}]),
        with_environment("no-file", configurationFileMounts={"absent": {"name": "a", "mountPath": "/a"}}),
    )
    server = start_fleet("--start-grace-seconds", 3, *flags)

    runs = endings(server, "no-image", "no-account", "no-secret", "no-file")

    failed = "SCHEDULING_FAILED", START_FAILED
    assert_ending(runs["no-image"], *failed, "image-pull", "localhost/absent:local")
    assert_ending(runs["no-secret"], *failed, "missing-secret", 'secret "absent" not found')
    assert_ending(runs["no-file"], *failed, "missing-config-map", 'configmap "absent" not found')
    assert_ending(
        runs["no-account"], failed[0], LAUNCH_FAILED, "missing-service-account", '"absent" not found'
    )
    eventually(lambda: not cluster.jobs() and not cluster.pods())


def test_within_the_grace_an_outage_is_waited_out_but_an_invalid_name_is_not(start_fleet, cluster, tmp_path):
    cluster.apply(
        eastern("bad-name", container=IMAGE | {"image": "Not_Lower_Case"}),
        eastern("late-image", container=IMAGE | {"image": "late"}),
        eastern("late-account", container=IMAGE | {"serviceAccountName": "late"}),
    )
    server = start_fleet("--start-grace-seconds", 3600)
    image, account = server.submit("late-image"), server.submit("late-account")

    assert_ending(
        endings(server, "bad-name")["bad-name"],
        "SCHEDULING_FAILED",
        START_FAILED,
        "invalid-image",
        "Not_Lower",
    )
    server.reason_mentions(image, "localhost/late:local")
    server.reason_mentions(account, 'serviceaccount "late" not found')
    cluster.node.load_busybox("localhost/late:local")
    cluster.kubectl("create", "serviceaccount", "late")

    assert [server.finished(run_id)["stage"] for run_id in (image, account)] == ["COMPLETED"] * 2


def test_the_grace_starts_again_when_we_come_back_and_no_healthy_run_is_killed(start_fleet, cluster):
    secret = {"mappedEnvironmentVariables": [{"secretRef": {"name": "tardy"}}]}
    cluster.apply(
        eastern("tardy", runtimeEnvironment=secret), eastern("never", container=IMAGE | {"image": "absent"})
    )
    server = start_fleet("--start-grace-seconds", 8, "--no-sync")
    healthy, mended, hopeless = (server.submit(name) for name in ("hold", "tardy", "never"))
    server.reason_mentions(mended, "not found")
    server.reason_mentions(hopeless, "absent")
    server.started(healthy)

    server.stop(signal.SIGKILL)
    cluster.kubectl("create", "secret", "generic", "tardy")
    eventually(lambda: cluster.jobs(mended)[0]["status"].get("succeeded"), 60)
    returned = datetime.now(UTC)
    server.start()

    assert server.finished(mended)["stage"] == "COMPLETED"
    assert datetime.fromisoformat(server.finished(hopeless)["finishedAt"]) > returned + timedelta(seconds=8)
    assert server.get(healthy)["reason"] == "Running on shard east."


def test_a_report_made_after_the_deadline_beats_it(start_fleet, cluster):
    on_term = f"trap 'sleep 4; {RETURN}; exit 1' TERM"
    cluster.apply(eastern("last-word", f"{FETCH}; {on_term}; echo ready; sleep 600 & wait"))
    server = start_fleet()
    run_id = server.submit("last-word", {"saved": True})
    server.started(run_id)
    eventually(lambda: "ready" in cluster.kubectl("logs", f"job/{run_id}"))

    cluster.bring_deadline_forward(run_id)

    assert json.loads(server.result(run_id)) == {"saved": True}
    assert "DeadlineExceeded" in json.dumps(cluster.jobs(run_id)[0]["status"])


def test_the_log_and_the_exit_reason_outlast_the_pod(start_fleet, cluster):
    cluster.apply(eastern("wordy", "seq 500; exit 3", fatal=[3]), eastern("chatty", "echo so far; sleep 600"))
    server = start_fleet()
    failed, cancelled = server.submit("wordy"), server.submit("chatty")
    server.started(cancelled)
    eventually(lambda: "so far" in cluster.kubectl("logs", f"job/{cancelled}"))
    server.cancel(cancelled)
    server.finished(failed)
    eventually(lambda: len(server.logs(failed).split()) == 500)

    cluster.kubectl("delete", "job", failed, "--cascade=foreground")

    assert server.logs(failed).split() == [str(number) for number in range(1, 501)]
    assert "exited with code 3" in server.get(failed)["error"]["details"]
    assert server.cli("logs", cancelled).stdout == "so far\n"


def test_an_eviction_while_nobody_watches_spends_no_retry_and_a_cancel_still_ends_the_run(
    start_fleet, cluster
):
    cluster.apply(eastern("evictable", STOPS_WHEN_ASKED, retries=0))
    server = start_fleet()
    run_id = server.submit("evictable")
    server.started(run_id)

    def evict_and_await_the_next_pod():
        (name,) = running_pods()
        cluster.evict(name)
        return lambda: eventually(lambda: running_pods() not in ([], [name]), 60)

    def running_pods():
        return [
            pod["metadata"]["name"] for pod in cluster.pods(run_id) if pod["status"]["phase"] == "Running"
        ]

    server.stop(signal.SIGKILL)
    replaced = evict_and_await_the_next_pod()
    replaced()
    server.start()
    server.reason_mentions(run_id, "Running on shard east.")

    evict_and_await_the_next_pod()
    server.reason_mentions(run_id, "was evicted (EvictionByEvictionAPI")
    assert server.cancel(run_id)["stage"] == "CANCELLED"
    eventually(lambda: not cluster.jobs(run_id) and not cluster.pods(run_id))


@contextmanager
def sidecar_injected(cluster, script='trap "exit 0" TERM; sleep 600 & wait', *, is_native=False):
    fields = f"name: 'mesh', image: 'localhost/busybox:local', command: ['sh', '-c', '{script}']"
    if is_native:  # The API server fails on a list of typed objects in a patch, so the list is added first.
        sidecar = f"Object.spec.initContainers{{{fields}, restartPolicy: 'Always'}}"
        additions = {"/spec/initContainers": "[]", "/spec/initContainers/0": sidecar}
    else:
        additions = {"/spec/containers/0": f"Object.spec.containers{{{fields}}}"}
    steps = (f"JSONPatch{{op: 'add', path: '{path}', value: {value}}}" for path, value in additions.items())
    patch = {"expression": f"[{', '.join(steps)}]"}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    common = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": "mesh"}}
    spec = {
        "matchConstraints": {"resourceRules": [rule]},
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": patch}],
    }
    cluster.apply(
        common | {"kind": "MutatingAdmissionPolicy", "spec": spec},
        common | {"kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": "mesh"}},
    )

    def is_injecting():
        return "mesh" in cluster.kubectl("run", "probe", "--image=none", "--dry-run=server", "-ojson")

    try:
        eventually(is_injecting)
        yield
    finally:
        cluster.kubectl("delete", "mutatingadmissionpolicybinding,mutatingadmissionpolicy", "mesh")
        eventually(lambda: not is_injecting())


def test_an_injected_sidecar_keeps_no_run_from_ending(start_fleet, cluster):
    cluster.apply(eastern("quiet", "echo done"), eastern("unlucky", "exit 4", transient=[137, 143]))
    server = start_fleet()

    with sidecar_injected(cluster):
        runs = endings(server, "quiet", "echo", "fatal", "unlucky")

    assert (runs["quiet"]["stage"], runs["echo"]["stage"]) == ("COMPLETED", "COMPLETED")
    assert_ending(runs["fatal"], "FAILED", "The algorithm exited", "fatal-exit", "code 3")
    assert_ending(runs["unlucky"], "FAILED", "The algorithm exited", "retries-used-up", "code 4")
    eventually(lambda: not cluster.pods() and "mesh" not in cluster.node.running_containers())
    assert server.logs(runs["quiet"]["id"]) == "done\n"


def test_the_code_with_which_a_native_sidecar_is_stopped_matches_no_rule(start_fleet, cluster):
    cluster.apply(
        eastern("not-fatal", "exit 1", fatal=[137, 143]),
        eastern("not-transient", "exit 1", transient=[137, 143]),
    )
    server = start_fleet()

    with sidecar_injected(cluster, 'trap "exit 143" TERM; sleep 600 & wait', is_native=True):
        runs = endings(server, "not-fatal", "not-transient")

    for run in runs.values():
        assert_ending(run, "FAILED", "The algorithm exited with code 1.", "retries-used-up")


def test_an_eviction_that_ends_a_run_is_named(start_fleet, cluster):
    limits = {"limits": {"cpu": "1", "memory": "64Mi", "ephemeral-storage": "1Mi"}}
    cluster.apply(
        eastern("untidy", f"head -c 9000000 /dev/zero > /tmp/a; {STOPS_WHEN_ASKED}", computeResources=limits)
    )

    run = endings(start_fleet(), "untidy")["untidy"]

    assert_ending(run, "FAILED", "Its pod was evicted.", "eviction", "ephemeral", "1Mi")
