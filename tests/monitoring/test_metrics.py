import json
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.server.conftest import write_templates
from tests.support.manifests import template, workgroup, write_manifests
from tests.support.processes import Daemons, eventually, free_ports
from tests.support.programs import conda

FILES = Path(__file__).parents[2] / "charts/nexus/files"
RULES = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FILES / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


@contextmanager
def prometheus(folder, targets=(), rule_files=()):
    """A real Prometheus with the chart's alerts, and a client for its API."""
    (port,) = free_ports(1)
    configuration = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(FILES / "alerts.yaml"), *rule_files],
        "scrape_configs": [{"job_name": "nexus", "static_configs": targets}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(configuration))
    with Daemons(folder) as daemons, httpx2.Client(base_url=f"http://127.0.0.1:{port}/api/v1") as http:
        program = conda("prometheus", "prometheus") / "prometheus"
        daemons.start("prometheus", program, f"--web.listen-address=127.0.0.1:{port}")
        daemons.wait_for("Prometheus", lambda: "ready to receive" in daemons.log("prometheus"))
        yield http


def alerts(http):
    return {alert["labels"]["alertname"] for alert in http.get("/alerts").json()["data"]["alerts"]}


def families(process):
    return list(text_string_to_metric_families(process.http.get("/metrics").text))


def total(process, name, **labels):
    samples = [sample for family in families(process) for sample in family.samples]
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def test_metrics_and_logs_follow_runs_from_their_arrival_to_their_cause(database_url, start_server):
    server = start_server("--database-url", database_url, "--local-slots", 1, "--log-format", "json")
    done, failed = (server.finished(server.submit(name))["id"] for name in ("echo", "fatal"))
    server.started(held := server.submit("hold"))
    waiting = [server.submit("hold") for _ in range(3)]
    server.cancel(waiting[0])
    server.submit("echo", after=[held])

    eventually(lambda: total(server, "nexus_queue_gated", queue="default") == 1)
    assert total(server, "nexus_queue_depth", queue="default") == 2
    assert total(server, "nexus_runs_accepted_total", queue="default") == 7
    assert 0 < total(server, "nexus_queue_oldest_seconds") < 60
    assert [
        total(server, "nexus_runs_finished_total", cause=cause)
        for cause in ("none", "fatal-exit", "cancelled")
    ] == [1] * 3
    steps = [
        total(server, "nexus_stage_seconds_count", stage=each)
        for each in ("buffer", "queue", "launch", "start")
    ]
    assert steps == [7, 3, 3, 3]
    assert (
        total(server, "nexus_shard_attempts", shard="local", state="started")
        == total(server, "nexus_shard_up")
        == 1
    )
    assert total(server, "nexus_http_requests_total", route="POST /api/v1/runs", status="202") == 7
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert [
        {line["event"] for line in lines if line.get("run") == run_id} for run_id in (done, failed, held)
    ] == [
        {"run_launched", "run_finished"},
        {"run_launched", "run_finished"},
        {"run_launched"},
    ]


def test_nothing_that_a_caller_sends_becomes_a_label(start_server):
    server = start_server()

    for number in range(5):
        server.http.request("GET" if number else "PURGE", f"/odd-{number}")
        server.http.get(f"/api/v1/runs/odd-{number}")
        server.http.post(f"/algorithm/v1/run/odd-{number}", json={"algorithmParameters": {}, "queue": "odd"})

    assert re.findall("odd|PURGE", server.http.get("/metrics").text) == []
    assert total(server, "nexus_http_requests_total", route="unknown") == 5


@pytest.mark.slow
def test_the_dashboard_and_the_alerts_work_in_a_real_prometheus(scaled, control_plane, tmp_path):
    write_manifests(
        write_templates(scaled.templates), workgroup("far", "dead"), template("stuck", workgroup="far")
    )
    control_plane.write_kubeconfig(tmp_path / "shards/dead.kubeconfig", port=free_ports(1)[0])
    (health_port,) = free_ports(1)
    server = scaled.server("--auth", "--health-port", health_port)
    source = ["--kubeconfig", control_plane.kubeconfig, "--shards", tmp_path / "shards"]
    worker = scaled.worker("--local-shard", "one", *source)
    server.sign_in()
    server.submit("stuck")
    server.finished(server.submit("echo"))
    eventually(lambda: "nexus_sync_items{" in server.http.get("/metrics").text)

    exported = {
        name
        for process in (server, worker)
        for family in families(process)
        for name in (
            f"{family.name}_total" if family.type == "counter" else None,
            *(each.name for each in family.samples),
        )
    }
    used = set(
        re.findall(r"\b(?:nexus|process)_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)]))
    )
    assert (len(used) > 12, used - exported) == (True, set())

    targets = [{"targets": [f"127.0.0.1:{each}" for each in (health_port, worker.port)]}]
    with prometheus(tmp_path, targets=targets) as http:

        def empty_panels():
            queries = [query.replace("$job", "nexus").replace("$__rate_interval", "1m") for query in QUERIES]
            answers = {query: http.get("/query", params={"query": query}).json() for query in queries}
            assert [answer for answer in answers.values() if answer["status"] != "success"] == []
            return [query for query, answer in answers.items() if not answer["data"]["result"]]

        eventually(lambda: alerts(http) - {"NexusSyncFailing"} == {"NexusShardUnreachable"}, 60)
        eventually(lambda: ["nexus_duty_failures" in query for query in empty_panels()] in ([], [True]))
        worker.stop(signal.SIGTERM)
        eventually(lambda: "NexusNoWorker" in alerts(http))


@pytest.mark.slow
def test_a_failing_loop_and_a_row_that_is_set_aside_raise_their_alerts(tmp_path):
    faults = [
        {"record": name, "expr": "vector(1)"} for name in ("nexus_duties_failing", "nexus_rows_set_aside")
    ]
    (tmp_path / "faults.yml").write_text(json.dumps({"groups": [{"name": "faults", "rules": faults}]}))

    with prometheus(tmp_path, rule_files=["faults.yml"]) as http:
        eventually(lambda: {"NexusDutyFailing", "NexusRowsSetAside"} <= alerts(http))
