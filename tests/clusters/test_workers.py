"""Several Celery workers on real clusters."""

import threading

import pytest

from tests.clusters.conftest import MANIFESTS
from tests.support.manifests import template, write_manifests
from tests.support.processes import eventually, free_ports


@pytest.fixture
def server(scaled, cluster, faults, tmp_path):
    cluster.write_kubeconfig(tmp_path / "shards/east.kubeconfig")
    write_manifests(scaled.templates, *MANIFESTS)
    (port,) = free_ports(1)
    yield scaled.server("--public-url", f"http://{cluster.node.expose(port)}", port=port)
    cluster.delete_all_jobs()


@pytest.fixture
def workers(scaled, server, tmp_path):
    pair = [scaled.worker("--shards", tmp_path / "shards") for _ in range(2)]
    eventually(lambda: sorted(len(worker.leases) for worker in pair) == [1, 2])
    eventually(lambda: [shard["state"] for shard in server.shards().values()] == ["ready"] * 2)
    return pair


def holder_first(workers, lease):
    return sorted(workers, key=lambda worker: lease not in worker.leases)


def test_a_pod_that_fails_before_two_workers_is_retried_once_and_the_run_goes_on(
    scaled, server, workers, cluster
):
    script = 'wget -qO- "$NEXUS_PAYLOAD_URL"; sleep 600 & trap "exit 4" TERM; wait'
    write_manifests(scaled.templates, template("retried", script, workgroup="east-pool", retries=1))
    eventually(lambda: "retried" in server.template_names())
    run_id = server.submit("retried")
    server.started(run_id)
    (job,) = cluster.jobs(run_id)
    variables = {
        each["name"]: each["value"] for each in job["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    result_path = variables["NEXUS_RESULT_URL"].removeprefix(variables["NEXUS_URL"])

    def phases():
        return sorted(pod["status"]["phase"] for pod in cluster.pods(run_id))

    def fail_the_running_pod():
        (name,) = [
            pod["metadata"]["name"] for pod in cluster.pods(run_id) if pod["status"]["phase"] == "Running"
        ]
        eventually(lambda: "sleep 600\n" in cluster.kubectl("exec", name, "--", "ps"))
        try:
            cluster.kubectl("exec", name, "--", "kill", "1")
        except RuntimeError as error:
            # The container's end kills whatever else runs in it, sometimes before `kill` has exited.
            if "exit code 137" not in str(error):
                raise

    fail_the_running_pod()
    server.reason_mentions(run_id, "exited with code 4")
    holder, _ = holder_first(workers, "shard east")
    holder.stop()  # The other now meets the same failure in its listing.
    eventually(lambda: phases() == ["Failed", "Running"], 60)
    run = server.reason_mentions(run_id, "Running on shard east.")
    assert (run["stage"], run["attempt"], len(cluster.jobs())) == ("RUNNING", 1, 1)

    fail_the_running_pod()
    assert server.finished(run_id)["error"]["kind"] == "retries-used-up"
    assert (phases(), server.http.put(result_path, content=b"late").status_code) == (["Failed"] * 2, 403)


def test_a_paused_workers_launches_are_taken_over_and_the_job_it_still_makes_is_removed(
    scaled, server, workers, faults, control_plane
):
    sleeper, other = holder_first(workers, "shard west")
    is_held_up, may_pass = threading.Event(), threading.Event()

    def hold_the_first_create_up(call):
        if call.creates_job and not is_held_up.is_set():
            is_held_up.set()
            may_pass.wait()

    faults.fault = hold_the_first_create_up
    run_id = server.submit("western")
    assert is_held_up.wait(30)
    with sleeper.paused():
        eventually(lambda: server.get(run_id)["stage"] == "RUNNING", 30, "the takeover")
        assert (scaled.attempts_holding_capacity(), len(control_plane.jobs())) == (1, 1)
        server.cancel(run_id)
        eventually(lambda: not scaled.attempts_holding_capacity())
        eventually(lambda: not scaled.query("SELECT 1 FROM attempts WHERE needs_log"))
        before = scaled.query("SELECT * FROM attempts"), server.get(run_id)["history"]
        may_pass.set()
        eventually(lambda: "stray_job_removed" in other.log)

    eventually(lambda: "lease_given_up" in sleeper.log and sleeper.leases)
    assert [line["message"] for line in before[1]].count("Its Job was created.") == 1
    assert (scaled.query("SELECT * FROM attempts"), server.get(run_id)["history"]) == before
    assert (control_plane.jobs(), control_plane.pods()) == ([], [])


def test_a_root_cancelled_while_it_spawns_on_two_clusters_leaves_nothing(
    scaled, server, workers, cluster, control_plane
):
    spawn = """while true; do for child in hold western western; do
        wget -qO- --header "Authorization: Bearer $NEXUS_TOKEN" "$NEXUS_URL/api/v1/runs" \\
            --post-data '{"algorithm": "'$child'", "parent": "'$NEXUS_RUN_ID'"}'
    done; sleep 0.5; done"""
    write_manifests(scaled.templates, template("spawner", spawn, workgroup="east-pool"))
    eventually(lambda: "spawner" in server.template_names())
    root = server.submit("spawner")
    eventually(lambda: len(cluster.jobs()) > 3 and len(control_plane.jobs()) > 3, 60)

    server.cancel(root)
    late = server.http.post("/api/v1/runs", json={"algorithm": "western", "parent": root})

    assert (late.status_code, "takes no more children" in late.text) == (400, True)
    eventually(lambda: not scaled.attempts_holding_capacity(), 60)
    eventually(lambda: not (cluster.jobs() or cluster.pods() or control_plane.jobs() or control_plane.pods()))
    assert {run["stage"] for run in server.runs()} == {"CANCELLED"}
