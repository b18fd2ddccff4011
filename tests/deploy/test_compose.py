"""Runs the commands, variables and health checks of docker-compose.yml as plain processes."""

import graphlib
import json
import re
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.deploy.image import ROOT, final_stage
from tests.support.nexus import clean_environment, end_local_jobs, nexus
from tests.support.processes import Daemons, free_ports
from tests.support.programs import conda, find_or_install, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    compose = conda("compose", "docker-compose") / "docker-compose"
    environment = {"HOME": str(tmp_path_factory.mktemp("home"))}
    return json.loads(run(compose, "config", "--format", "json", cwd=ROOT, env=environment))["services"]


def in_order(services):
    return graphlib.TopologicalSorter(
        {name: each.get("depends_on", ()) for name, each in services.items()}
    ).static_order()


def test_data_is_on_volumes_and_only_the_api_is_published_and_only_on_loopback(services):
    stage = final_stage()
    kept = {
        name: [each["target"] for each in service.get("volumes", ()) if each["type"] == "volume"]
        for name, service in services.items()
    }

    assert kept["postgres"] == ["/var/lib/postgresql/data"]
    assert {f"NEXUS_DATA={path}" for name in ("api", "worker", "local-worker") for path in kept[name]} == {
        stage["ENV"].split()[0]
    }
    assert [(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", ())] == [
        ("api", "127.0.0.1")
    ]
    assert not stage["USER"].startswith(("0", "root"))


def test_the_services_come_up_in_order_and_run_the_examples(services, postgresql, tmp_path):
    ports = dict(zip(("6379", "8080", "9090", "9091"), free_ports(4), strict=True)) | {
        "5432": postgresql.port
    }
    places = {
        "/var/lib/nexus": tmp_path / "data",
        "/templates": shutil.copytree(ROOT / "examples", tmp_path / "examples"),
    }
    stage = final_stage()
    image_variables = dict(pair.split("=") for pair in stage["ENV"].split())
    programs = {
        "redis-server": find_or_install("redis-server", "redis-server"),
        "redis-cli": find_or_install("redis-cli", "redis-server"),
        "pg_isready": postgresql.programs / "pg_isready",
    }

    def here(text):
        """Services' names, ports and folders become this machine's. Everything listens on loopback."""
        text = re.sub(rf"(?<=[@/])({'|'.join(services)})(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        return str(places.get(text) or re.sub("|".join(ports), lambda port: str(ports[port[0]]), text))

    def process(name, command):
        variables = (
            image_variables | services[name].get("environment", {}) if "build" in services[name] else {}
        )
        # Beyond loopback, as in the container, that is implied.
        environment = clean_environment(
            NEXUS_AUTH="true", **{key: here(value) for key, value in variables.items()}
        )
        words = [*map(here, command), *(["--bind", "127.0.0.1"] if command[0] == "redis-server" else [])]
        return words, {"env": environment, "executable": programs.get(command[0])}

    def execute(name, *command):
        words, options = process(name, command)
        return subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, timeout=120, **options)

    with Daemons(tmp_path) as daemons, ExitStack() as stack:
        stack.callback(end_local_jobs, tmp_path / "data/local")
        for name in in_order(services):
            service = services[name]
            command = [
                *(json.loads(stage["ENTRYPOINT"]) if "build" in service else ()),
                *(service["command"] or ()),
            ]
            if name == "postgres":  # Its image's entry point does this.
                postgresql.execute(
                    "CREATE DATABASE {POSTGRES_DB} OWNER {POSTGRES_USER}".format(**service["environment"])
                )
            elif service["restart"] == "no":
                assert execute(name, *command).returncode == 0
                continue
            else:
                words, options = process(name, command)
                daemons.start(name, *words, **options)
            daemons.wait_for(
                name,
                lambda name=name: not execute(name, *services[name]["healthcheck"]["test"][1:]).returncode,
            )

        token = execute("api", "nexus", "token", "create", "me").stdout.strip()
        client = ["--url", here("http://api:8080"), "--token", token, "--wait"]
        plan = nexus("submit", "best-routes", "-p", "tries=2", *client)
        words = nexus("submit", "word-frequency", "-p", "text=to be to", *client)
        doctor = execute("api", "nexus", "doctor")

    assert len(json.loads(plan.stdout)["km_by_seed"]) == 2, plan.stderr
    assert words.stdout == "to 2\nbe 1\n"
    assert re.findall("WARN|FAIL", doctor.stdout + doctor.stderr) == [], doctor.stdout
    assert doctor.returncode == 0
