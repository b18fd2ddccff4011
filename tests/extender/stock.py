"""pipego's stock config without its fetcher, three nodes for it, and a running service."""

import json
import re
import signal
from contextlib import contextmanager

import yaml

from tests.support.forked import Forked
from tests.support.nexus import clean_environment
from tests.support.processes import eventually

FILTERS = ["NodeName", "NodeAffinity", "NodeResourcesFit", "NodeUnschedulable"]


def config(**stages):
    """Each stage is given as the list of its enabled entries."""
    stock = {
        "filter": [
            {"name": name, "path": "./filter", "priority": FILTERS.index(name) + 1}
            for name in sorted(FILTERS)
        ],
        "score": [
            {"name": "NodeResourcesFit", "weight": 2},
            {"name": "NodeResourcesBalancedAllocation", "weight": 1},
        ],
    }
    spec = {stage: {"enabled": entries, "disabled": None} for stage, entries in (stock | stages).items()}
    logger = {"callerSkip": 2, "fileName": "scheduler.log", "logLevel": "debug"}
    return {
        "apiVersion": "v1",
        "kind": "scheduler",
        "metadata": {"name": "a"},
        "spec": spec | {"logger": logger},
    }


def amounts(*three):
    return dict(zip(("milliCPU", "memory", "storage"), three, strict=True))


def node(name, allocatable, requested, label="", **more):
    return {
        "name": name,
        "host": name,
        "label": label,
        "allocatableResource": amounts(*allocatable),
        "requestedResource": amounts(*requested),
        **more,
    }


NODES = [
    node("n1", (1024, 2048, 4096), (512, 1024, 2048), "ssd", unschedulable=True),
    node("n2", (4000, 8000, 8000), (1000, 1000, 0), "hdd"),
    node("n3", (1000, 1000, 0), (900, 0, 0), "ssd"),
]
# What the task has besides, the filter that decides, and the winner.
CHOICES = [
    ({"nodeName": "n3"}, "NodeName", "n3"),
    ({"nodeName": "n9", "nodeSelectors": ["ssd"]}, "NodeAffinity", "n1"),
    ({"nodeSelectors": ["nvme"]}, "NodeResourcesFit", "n2"),
    ({}, "NodeResourcesFit", "n2"),
    ({"requestedResource": amounts(9000, 512, 1024)}, "NodeUnschedulable", "n2"),
]


def request(nodes=NODES, **task):
    return {
        "kind": "scheduler",
        "spec": {"task": {"requestedResource": amounts(256, 512, 1024)} | task, "nodes": nodes},
    }


def write_stock(folder):
    (folder / "config.yml").write_text(yaml.safe_dump(config()))
    (folder / "request.json").write_text(json.dumps(request()))
    return folder / "config.yml", folder / "request.json"


@contextmanager
def serving(folder, document, *flags, stop=signal.SIGTERM):
    """Yields its ports by kind, and its log's path."""
    (path := folder / "config.yml").write_text(yaml.safe_dump(document))
    (log := folder / "extender.log").write_text("")
    command = ["nexus", "placement", "serve", "-c", str(path), *map(str, flags)]
    process = Forked(command, stdout=log, stderr=log, env=clean_environment())
    try:
        eventually(lambda: "listening" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield dict(re.findall(r"(\w+)_port=(\d+)", log.read_text())), log
        process.send_signal(stop)
        assert (process.wait(30), "Traceback" in log.read_text()) == (0, False)
    finally:
        process.kill()
