"""Measures submissions launched per second, beside Prefect on the same PostgreSQL and the same API server."""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
import psutil
import urllib3

from benchmarks.pipeline.figures import compare
from benchmarks.pipeline.launches import THREADS, site
from benchmarks.support.hosts import Host, Installation
from benchmarks.support.jobs import LAUNCHED
from tests.support.nexus import clean_environment
from tests.support.processes import Daemons, eventually, free_ports, is_listening
from tests.support.programs import cached, run

OURS, THEIRS = 1000, 100  # These are the numbers of submissions in one turn.
NAMESPACE = "prefect"
REQUIREMENTS = Path(__file__).with_name("prefect.txt")
# These settings turn off all that launching can do without, and make Prefect's worker poll 100 times as often
# as by default.
FAVOURABLE = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_LOGGING_LEVEL": "WARNING",
    "PREFECT_LOGGING_TO_API_ENABLED": "false",
    "PREFECT_WORKER_QUERY_SECONDS": "0.1",
    "PREFECT_SERVER_DATABASE_SQLALCHEMY_POOL_SIZE": "20",
    "PREFECT_INTEGRATIONS_KUBERNETES_CLUSTER_UID": "bench",
    "PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_ENABLED": "false",
}


def beside_prefect(host: Host, turns: int) -> None:
    if not host.postgresql:
        return

    def ours(installation: Installation) -> tuple[float, int]:
        launched, began = LAUNCHED.format(installation.last_seq()), time.time()
        post_many(f"{installation.server.url}/api/v1/runs", {"algorithm": "bench"}, OURS, installation.token)
        return OURS / (installation.time_of_last(OURS, launched) - began), OURS

    def baseline() -> float:
        worker.resume()
        wanted, began = count_jobs(here.plane) + THEIRS, time.time()
        post_many(address, {}, THEIRS)
        eventually(lambda: count_jobs(here.plane) >= wanted, 600, "Prefect's Jobs")
        seconds = time.time() - began
        worker.suspend()  # The worker's polling would slow our turn.
        return THEIRS / seconds

    with site(host) as here, prefect(host, here.plane) as (worker, address):
        title = "Submissions launched a second, beside Prefect"
        compare(title, "at least 50", turns, baseline, ours, here.installations)


def post_many(url: str, body: object, count: int, token: str = "none") -> None:
    """Post the body many times.

    The lightest client is used, since it shares the cores with what it measures.
    """
    headers = {"Authorization": f"Bearer {token}"}
    with urllib3.PoolManager(maxsize=THREADS, timeout=120) as http, ThreadPoolExecutor(THREADS) as pool:
        for reply in pool.map(lambda _: http.request("POST", url, json=body, headers=headers), range(count)):
            if reply.status >= 300:
                sys.exit(f"{url} answered {reply.status}: {reply.data!r}")


def count_jobs(plane: Any) -> int:
    page = json.loads(plane.get(f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs?limit=1"))
    return len(page["items"]) + int(page["metadata"].get("remainingItemCount", 0))


@contextmanager
def prefect(host: Host, plane: Any) -> Iterator[tuple[psutil.Process, str]]:
    """Start Prefect's server and one Kubernetes worker. Yield the worker and the address that takes a run."""
    (port,), folder, program = free_ports(1), host.new_folder(), _installed()
    api = f"http://127.0.0.1:{port}/api"
    plane.kubectl("create", "namespace", NAMESPACE)
    assert host.postgresql
    with host.postgresql.database() as url, httpx2.Client(base_url=api, timeout=120, trust_env=False) as http:
        environment = clean_environment(
            **FAVOURABLE,
            HOME=str(folder),
            KUBECONFIG=str(plane.kubeconfig),
            PREFECT_API_URL=api,
            PREFECT_SERVER_DATABASE_CONNECTION_URL=url.replace("postgresql:", "postgresql+asyncpg:"),
        )

        def post(path: str, **body: object) -> str:
            return str(http.post(path, json=body).raise_for_status().json()["id"])

        with Daemons(folder, env=environment) as daemons:
            daemons.start(
                "server", program, "server", "start", "--no-services", "--host=127.0.0.1", f"--port={port}"
            )
            daemons.wait_for("Prefect's server", lambda: is_listening(port))
            daemons.start(
                "worker",
                program,
                "worker",
                "start",
                "--pool=bench",
                "--type=kubernetes",
                "--install-policy=never",
            )
            daemons.wait_for("Prefect's worker", lambda: http.get("/work_pools/bench").is_success)
            deployment = post(
                "/deployments/",
                name="bench",
                flow_id=post("/flows/", name="bench"),
                work_pool_name="bench",
                job_variables={
                    "namespace": NAMESPACE,
                    "image": "localhost/busybox:local",
                    "stream_output": False,
                },
            )
            yield psutil.Process(daemons.pid("worker")), f"{api}/deployments/{deployment}/create_flow_run"


def _installed() -> Path:
    def install(folder: Path) -> None:
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        uv_pip = [sys.executable, "-m", "uv", "pip", "install", "--compile-bytecode"]
        run(*uv_pip, "--python", folder / "bin/python", "-r", REQUIREMENTS)

    return Path(cached("prefect", REQUIREMENTS.read_text(), install), "bin/prefect")
