import csv
import json
import time

import msgspec
import yaml

from nexus.admission.capacity import ShardTerms
from nexus.placement import Node, Taint
from nexus.service.fleet.simulator_export import _fleet
from nexus.simulator.fleet import Fleet
from nexus.store.queries.fleet import nodes
from nexus.store.queries.fleet import shards as shard_queries
from tests.support.manifests import asking, queue, template, workgroup, write_manifests
from tests.support.nexus import Server, nexus

GATED = "until [ -e gate ]; do sleep 0.05; done"


def test_a_replay_of_what_really_ran_starts_the_runs_in_the_same_order(database_url, tmp_path):
    tolerant = workgroup("pool", "east", tolerations=[{"key": "a", "operator": "Exists"}])
    gated = template("gated", GATED, workgroup="pool", computeResources=asking("500m", gpus=1))
    templates = write_manifests(
        tmp_path / "templates",
        tolerant,
        gated,
        queue("a", weight=2, maxRunning=3, quota={"cpu": "9"}),
        queue("b"),
    )
    with Server(
        tmp_path, "--templates", templates, "--local-slots", 1, "--database-url", database_url
    ) as server:
        began = time.monotonic()
        first = server.started(server.submit("gated"))["id"]
        delay = time.monotonic() - began
        ids = [
            server.submit("gated", queue=name, priority=priority) for name in "ab" for priority in (0, 2, 1)
        ]
        ids.append(server.submit("gated", after=ids))
        server.cancel(server.submit("gated"))
        # A replay assigns the first run at once, so it ends sooner there. The others must be waiting by then.
        time.sleep(delay)
        (templates / "gate").touch()
        for run_id in ids:
            server.finished(run_id)
        (tmp_path / "day.csv").write_text(server.cli("export", "--since", "1h").stdout)
        (tmp_path / "fleet.yaml").write_text(server.cli("export", "--fleet").stdout)
        assert server.cli("export", "--since", "2999-01-01").stdout.count("\n") == 1

    done = nexus(
        "simulate",
        "replay",
        "day.csv",
        "--fleet=fleet.yaml",
        "--policy=default",
        "--json",
        cwd=tmp_path,
    )

    with (tmp_path / "day.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == [first, *ids]
    assert [rows[2][name] for name in ("queue", "priority", "cpu", "memory", "gpu", "shards")] == [
        "a",
        "2",
        "500m",
        "1Gi",
        "1",
        "east",
    ]
    assert json.loads(rows[0]["constraints"]) == {"tolerations": [{"key": "a", "operator": "Exists"}]}
    assert yaml.safe_load((tmp_path / "fleet.yaml").read_text())["queues"]["a"] == {
        "weight": 2,
        "maxRunning": 3,
        "quota": {"cpu": "9"},
    }
    assert rows[-1]["submitted"] > rows[-2]["started"]
    assert (done.stderr, json.loads(done.stdout)["default"]["fidelity"]["most_places_off"]) == ("", 0)


def test_a_snapshot_has_the_nodes_without_our_runs(database):
    taints = (Taint("a", "NoSchedule"),)
    busy = Node(
        "n", {"cpu": 4500, "pods": 9}, {"cpu": 3000}, {"zone": "1"}, taints, held_by_runs={"cpu": 1000}
    )
    database.write(shard_queries.register, ShardTerms("east", 7), "here", has_node_cache=True)
    database.write(nodes.replace, "east", [busy])

    (shard,) = Fleet.model_validate_json(msgspec.json.encode(database.read(_fleet))).shards

    assert shard.terms == ShardTerms("east", 7)
    assert shard.all_nodes() == [Node("n", busy.allocatable, {"cpu": 2000}, busy.labels, taints)]
