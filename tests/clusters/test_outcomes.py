"""COMPLETED means that the work was done, once: on a real node."""

import re
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.clusters.conftest import FETCH, RETURN
from tests.clusters.test_explaining import eastern
from tests.support.processes import eventually

# The first attempt waits to be stopped, and answers that with exit code 0.
POLITE = f"""if [ $NEXUS_ATTEMPT = 1 ]; then trap 'exit 0' TERM; echo ready; sleep 600 & wait; fi
{FETCH}; {RETURN}"""


def ready_pod(cluster, server, run_id):
    server.started(run_id)
    eventually(lambda: "ready" in cluster.kubectl("logs", f"job/{run_id}"))
    return cluster.pods(run_id)[0]["metadata"]["name"]


def await_completion_without_pod(cluster, run_id):
    eventually(
        lambda: cluster.jobs(run_id)[0]["status"].get("completionTime") and not cluster.pods(run_id), 60
    )


def test_a_pod_that_answers_its_eviction_with_exit_code_0_runs_again_and_spends_no_retry(
    start_fleet, cluster
):
    cluster.apply(eastern("polite", POLITE, retries=0))
    server = start_fleet()
    evicted, deleted, unwatched = ids = [server.submit("polite", {"n": n}) for n in range(3)]
    dependent = server.submit("echo", after=[evicted])
    pods = {run_id: ready_pod(cluster, server, run_id) for run_id in ids}

    cluster.evict(pods[evicted])
    cluster.kubectl("delete", "pod", pods[deleted], "--wait=false")
    assert [server.result(run_id) for run_id in (evicted, deleted)] == [b'{"n":0}', b'{"n":1}']
    assert server.finished(dependent)["history"][1]["at"] >= server.get(evicted)["finishedAt"]
    server.stop(signal.SIGKILL)
    cluster.evict(pods[unwatched])
    await_completion_without_pod(cluster, unwatched)
    server.start()

    assert server.result(unwatched) == b'{"n":2}'
    for run_id in ids:
        assert any("its exit code 0 is no success" in line for line in server.messages(run_id))


def test_exit_code_0_while_nobody_watched_counts_only_if_the_pod_can_still_be_read(start_fleet, cluster):
    cluster.apply(eastern("patient", "echo ready; until [ -e /tmp/go ]; do sleep 0.2; done"))
    server = start_fleet()
    kept, collected = ids = [server.submit("patient") for _ in range(2)]
    pods = {run_id: ready_pod(cluster, server, run_id) for run_id in ids}

    server.stop(signal.SIGKILL)
    for pod in pods.values():
        cluster.kubectl("exec", pod, "--", "sh", "-c", "(sleep 1; touch /tmp/go) >/dev/null 2>&1 &")
    eventually(lambda: all(cluster.jobs(run_id)[0]["status"].get("completionTime") for run_id in ids), 60)
    cluster.kubectl("delete", "pod", pods[collected])
    server.start()

    assert server.finished(kept)["stage"] == "COMPLETED"
    run = server.finished(collected)
    assert (run["stage"], run["error"]["kind"], run["attempt"]) == ("FAILED", "pod-deleted", 1)


def test_a_run_that_has_reported_gets_no_second_pod_however_its_process_then_ends(start_fleet, cluster):
    cluster.apply(
        eastern("clumsy", f"{FETCH}; {RETURN}; exit 1", retries=3),
        eastern("flaky", f"{FETCH}; {RETURN}; sleep 1; exit 75", transient=[75]),
        eastern("slow", f"{FETCH}; {RETURN}; until [ -e /tmp/go ]; do sleep 0.2; done; exit 1", retries=3),
    )
    server = start_fleet()
    *quick, slow = ids = [server.submit(name) for name in ("clumsy", "flaky", "slow")]

    def is_over(run_id):
        assert len(cluster.pods(run_id)) <= 1
        return all("Failed" in str(job["status"].get("conditions")) for job in cluster.jobs(run_id))

    assert [server.result(run_id) for run_id in ids] == [b"{}"] * 3
    eventually(lambda: all(map(is_over, quick)))
    eventually(lambda: "nexus.runs/finished" in cluster.jobs(slow)[0]["metadata"]["labels"])
    server.stop(signal.SIGKILL)
    pod = cluster.pods(slow)[0]["metadata"]["name"]
    cluster.kubectl("exec", pod, "--", "sh", "-c", "(sleep 1; touch /tmp/go) >/dev/null 2>&1 &")

    eventually(lambda: is_over(slow))


def test_after_a_database_is_put_back_no_job_from_its_future_passes_for_a_success(
    start_fleet, cluster, tmp_path
):
    cluster.apply(
        eastern("gated", f"echo ready; until [ -e /tmp/go ]; do sleep 0.2; done; {FETCH}; {RETURN}")
    )
    server = start_fleet()
    running = server.submit("gated")
    pod = ready_pod(cluster, server, running)
    server.http.post("/api/v1/queues/default/pause").raise_for_status()
    waiting = server.submit("echo", {"n": 1})
    with closing(sqlite3.connect(server.data / "nexus.db")) as live:
        live.execute("VACUUM INTO ?", [str(tmp_path / "copy.db")])
    server.http.post("/api/v1/queues/default/resume").raise_for_status()
    cluster.kubectl("exec", pod, "--", "sh", "-c", "(sleep 1; touch /tmp/go) >/dev/null 2>&1 &")
    eventually(
        lambda: [bool(job["status"].get("completionTime")) for job in cluster.jobs()] == [True] * 2, 60
    )

    server.stop()
    for stale in server.data.glob("nexus.db*"):
        stale.unlink()
    (tmp_path / "copy.db").rename(server.data / "nexus.db")
    server.start()
    server.http.post("/api/v1/queues/default/resume").raise_for_status()

    assert server.result(waiting) == b'{"n":1}'
    run = server.finished(running)
    assert (run["stage"], run["error"]["kind"]) == ("FAILED", "report-lost")


def test_a_job_in_any_language_sends_its_cpu_time_and_peak_memory_as_the_manual_shows(start_fleet, cluster):
    page = (Path(__file__).parents[2] / "docs/how-to/files-and-progress.md").read_text(encoding="utf-8")
    recipe = re.findall(r"```sh\n(cpu=.*?)```", page, re.DOTALL)[0]
    work = "awk 'BEGIN { s = \"x\"; for (i = 0; i < 25; i++) s = s s }'"
    cluster.apply(
        eastern("measured", f"{work}\n" + recipe.replace("curl -fT result.json", "wget -qO- --post-data 1"))
    )
    server = start_fleet()

    run = server.finished(server.submit("measured"))

    assert (run["stage"], 0 < run["cpuSeconds"] < 10, 32e6 < run["peakMemoryBytes"] < 500e6) == (
        "COMPLETED",
        True,
        True,
    )
