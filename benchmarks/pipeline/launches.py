"""Measures how fast Jobs reach a real API server without controllers, and how soon a waiter wakes."""

import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from kubernetes import client, config

from benchmarks.pipeline.figures import compare, empty_and_loaded
from benchmarks.support.hosts import Host, Installation
from benchmarks.support.jobs import LAUNCHED, LIFTED, TEMPLATES, jobs_like_ours
from benchmarks.support.measuring import timed
from nexus.kube.cluster import Cluster, ClusterError
from nexus.templates.jobs.labels import INSTALLATION
from tests.support.cluster.control_plane import NAMESPACE, kubernetes

BACKLOG = 1000
SAMPLES = 30
THREADS = 16
IDLE_SECONDS = 0.05


@dataclass
class Site:
    plane: Any
    installations: list[Installation]
    create: Callable[[Any], object]  # Creates a Job through the official client.


@contextmanager
def site(host: Host, servers: int = 1) -> Iterator[Site]:
    with kubernetes(with_crds=False, with_controllers=False) as plane:
        shards = plane.write_kubeconfig(host.new_folder() / "east.kubeconfig").parent
        settings = client.Configuration(connection_pool_maxsize=THREADS)
        config.load_kube_config(str(plane.kubeconfig), client_configuration=settings)
        settings.proxy = None  # As in Nexus, this spares a search of the environment at each call.
        with (
            client.ApiClient(settings) as api,
            empty_and_loaded(host, TEMPLATES, "--shards", shards, *LIFTED, servers=servers) as installations,
        ):
            # The replies are read, but not turned into the client's models.
            create: Any = partial(client.BatchV1Api(api).create_namespaced_job, _preload_content=False)
            yield Site(plane, installations, lambda job: create(NAMESPACE, job).read())


def from_backlog(host: Host, turns: int) -> None:
    def ours(installation: Installation) -> tuple[float, int]:
        launched = LAUNCHED.format(installation.last_seq())
        installation.post("queues/default/pause")
        installation.submit_batch("bench", BACKLOG)
        began = time.time()
        installation.post("queues/default/resume")
        return BACKLOG / (installation.time_of_last(BACKLOG, launched) - began), BACKLOG

    with site(host) as here, ThreadPoolExecutor(THREADS) as pool:

        def baseline() -> float:
            jobs = jobs_like_ours(BACKLOG)
            return BACKLOG / timed(lambda: list(pool.map(here.create, jobs)))

        compare(
            "Launches a second, from a backlog", "at least 0.7", turns, baseline, ours, here.installations
        )


def when_idle(host: Host, turns: int) -> None:
    with site(host) as here, arrivals(here.plane) as arrived:

        def submit(installation: Installation) -> float:
            began = time.perf_counter()
            installation.server.submit("bench")
            return arrived.get(timeout=30)[0] - began

        compare(
            "From submission until the Job exists, p50 in ms",
            "at most 4",
            turns,
            lambda: median_ms(lambda: timed(partial(here.create, *jobs_like_ours(1)))),
            lambda installation: (median_ms(partial(submit, installation)), SAMPLES),
            here.installations,
            is_rate=False,
        )


def wake_up(host: Host, turns: int) -> None:
    """Measure how soon a waiting client hears of a report.

    The report goes to one server and the client waits on another, except that an embedded installation has
    only one.
    """
    with site(host, servers=2) as here, arrivals(here.plane) as arrived, ThreadPoolExecutor(1) as pool:

        def accept() -> float:
            server, body = here.installations[0].server, {"algorithm": "bench"}
            seconds = timed(lambda: server.http.post("/api/v1/runs", json=body).raise_for_status())
            arrived.get(timeout=30)
            return seconds

        def report(installation: Installation) -> float:
            run_id, (_, job) = installation.server.submit("bench"), arrived.get(timeout=30)
            variables = {
                each["name"]: each["value"]
                for each in job["spec"]["template"]["spec"]["containers"][0]["env"]
            }
            address = urlsplit(variables["NEXUS_RESULT_URL"])._replace(scheme="", netloc="").geturl()
            woken = pool.submit(lambda: (installation.servers[-1].get(run_id, wait=30), time.perf_counter()))
            time.sleep(IDLE_SECONDS)
            began = time.perf_counter()
            installation.server.http.put(address, content=b"1").raise_for_status()
            run, woken_at = woken.result()
            if run["stage"] != "COMPLETED":
                sys.exit(f"The client was woken by something other than the report: {run}")
            return woken_at - began

        compare(
            "From a report until a waiting client has its answer, p50 in ms",
            "at most 10",
            turns,
            partial(median_ms, accept),
            lambda installation: (median_ms(partial(report, installation)), SAMPLES),
            here.installations,
            is_rate=False,
        )


def median_ms(sample: Callable[[], float]) -> float:
    samples = []
    for _ in range(SAMPLES):
        time.sleep(IDLE_SECONDS)
        samples.append(sample())
    return statistics.median(samples) * 1000


@contextmanager
def arrivals(plane: Any) -> Iterator[SimpleQueue[tuple[float, Any]]]:
    """Yield a queue of each Job that Nexus creates, with the time at which a watch reported it."""
    seen: SimpleQueue[tuple[float, Any]] = SimpleQueue()
    query = {"watch": "true", "resourceVersion": "0", "labelSelector": f"{INSTALLATION}!=baseline"}

    def watch(cluster: Cluster) -> None:
        with suppress(ClusterError):  # The API server stops before the watch does.
            for event in cluster.stream(f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs", query, 600):
                if event["type"] == "ADDED":
                    seen.put((time.perf_counter(), event["object"]))

    with closing(Cluster(plane.kubeconfig)) as cluster:
        threading.Thread(target=watch, args=[cluster], daemon=True).start()
        yield seen
