"""Measures runs from submission to clean-up: their cost beside a cluster's, and their local pace."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.pipeline.figures import compare, empty_and_loaded, show_memory
from benchmarks.support.hosts import Host, Installation
from benchmarks.support.measuring import cpu_seconds, ratios, spread, timed
from tests.support.cluster.control_plane import kubernetes
from tests.support.cluster.stand_in import stand_in_node
from tests.support.manifests import template
from tests.support.programs import find_or_install

ON_CLUSTER, LOCALLY = 100, 400
SLOTS = os.cpu_count() or 1
FINISHED = "SELECT finished_at AS at FROM runs WHERE seq > {} AND stage = 'COMPLETED'"
REMOVED = "SELECT ended_at AS at FROM attempts WHERE run_seq > {} AND state = 'REMOVED'"


def echo(**options: str) -> object:
    """Return a template whose algorithm fetches its payload and reports that as its result."""
    curl = f"{find_or_install('curl', 'curl')} --silent --fail --noproxy '*'"
    return template(
        "echo", f'{curl} "$NEXUS_PAYLOAD_URL" | {curl} -X PUT --data-binary @- "$NEXUS_RESULT_URL"', **options
    )


def whole_life(host: Host, turns: int) -> None:
    """Measure a run's whole life.

    Only one installation is up at a time, since each would watch the other's pods.
    """

    def live(installation: Installation) -> tuple[float, float]:
        first, before = (
            installation.last_seq(),
            (installation.cpu_seconds(), cpu_seconds(*plane.storage_pids)),
        )
        for _ in range(ON_CLUSTER):
            installation.server.submit("echo")
        installation.time_of_last(ON_CLUSTER, REMOVED.format(first))
        while plane.pods():
            time.sleep(1)
        after = installation.cpu_seconds(), cpu_seconds(*plane.storage_pids)
        if installation.value(f"SELECT count(*) FROM results WHERE run_seq > {first}") != ON_CLUSTER:
            sys.exit("Some runs gave no result, so the figures would mean nothing.")
        ours, theirs = ((end - start) / ON_CLUSTER * 1000 for start, end in zip(before, after, strict=True))
        return ours, theirs

    print("  CPU-ms for a run's whole life, beside those of the API server and etcd")
    costs, megabytes = [], []
    with kubernetes(with_crds=False) as plane, stand_in_node(plane, host.new_folder()):
        shards = plane.write_kubeconfig(host.new_folder() / "east.kubeconfig").parent
        for is_loaded in [False, True] if host.stored else [False]:
            with host.install(
                [echo()], "--shards", shards, "--keep-jobs-seconds", 1, is_loaded=is_loaded
            ) as each:
                _, *measured = [live(each) for _ in range(turns + 1)]
                megabytes.append(each.peak_megabytes())
            ours, theirs = zip(*measured, strict=True)
            costs.append(median(ours))
            if is_loaded:
                print(
                    f"    loaded    {costs[0] / costs[1]:.2f} of the speed, {median(ours):.1f} CPU-ms a run"
                )
            else:
                print(f"    baseline  {spread(theirs, 1)}\n    ours      {spread(ours, 1)}")
                target = 0.45 if host.postgresql else 0.3
                print(f"    ratio     {ratios(ours, theirs)}; target: at most {target}")
    show_memory(*megabytes)


def locally(host: Host, turns: int) -> None:
    def ours(installation: Installation) -> tuple[float, int]:
        finished, began = FINISHED.format(installation.last_seq()), time.time()
        installation.submit_batch("trivial", LOCALLY)
        return LOCALLY / (installation.time_of_last(LOCALLY, finished) - began), LOCALLY

    # The algorithm reports nothing, so its end would otherwise wait 2 s for a late report.
    flags = "--local-shard", "local", "--local-slots", SLOTS, "--report-grace-seconds", 0
    with (
        empty_and_loaded(host, [template("trivial", "true")], *flags) as installations,
        ThreadPoolExecutor(SLOTS) as pool,
    ):

        def baseline() -> float:
            return LOCALLY / timed(
                lambda: list(pool.map(subprocess.check_call, [["sh", "-c", "true"]] * LOCALLY))
            )

        compare(
            "Trivial runs a second on the local shard",
            "at least 0.25",
            turns,
            baseline,
            ours,
            installations,
        )
