import csv
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.extender.stock import write_stock
from tests.support.nexus import Server, clean_environment
from tests.support.programs import find_or_install, run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
with (ROOT / "examples/orders.csv").open(encoding="utf-8") as file:
    WEIGHTS = {row["order"]: float(row["weight_kg"]) for row in csv.DictReader(file)}


def check_plan(plan, capacity_kg=1200):
    assert sorted(stop for route in plan["routes"] for stop in route["stops"]) == sorted(WEIGHTS)
    for route in plan["routes"]:
        assert sum(WEIGHTS[stop] for stop in route["stops"]) <= capacity_kg + 1e-6
        assert route["minutes"] <= 300
    assert len(plan["routes"]) <= sum(WEIGHTS.values()) / capacity_kg + 2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    with Server(
        folder, "--templates", shutil.copytree(ROOT / "examples", folder / "examples"), "--local-slots", 1
    ) as server:
        yield server


def test_the_optimiser_delivers_every_order_within_the_limits(server):
    check_plan(json.loads(server.result(server.submit("route-optimiser", {"capacity_kg": 800}))), 800)


def test_the_optimiser_reads_a_spreadsheets_file_and_names_a_bad_cell(server):
    text = (ROOT / "examples/orders.csv").read_text(encoding="utf-8")
    saved = (
        "Orders for Monday\n\n"
        + text.replace(",", ";").replace(".", ",").replace("weight_kg", "Weight KG")
        + ";;\n"
    )
    (server.folder / "examples/saved.csv").write_text(saved, encoding="utf-8-sig", newline="\r\n")
    (server.folder / "examples/bad.csv").write_text(text.replace("55.", "north ", 1), encoding="utf-8")

    clean, same, bad = (
        server.submit("route-optimiser", {"orders": f"{name}.csv"}) for name in ("orders", "saved", "bad")
    )

    assert server.result(same) == server.result(clean)
    assert "bad.csv, line 2: latitude" in server.finished(bad)["error"]["details"]


def test_parents_fan_out_and_pick_the_best_even_with_one_slot(server):
    for parent in [server.submit("best-routes", {"tries": 3}) for _ in range(2)]:
        best = json.loads(server.result(parent))

        lengths = [json.loads(server.result(child["id"]))["total_km"] for child in server.runs(parent=parent)]
        assert (len(lengths), best["total_km"]) == (3, min(lengths))
        check_plan(best)


def test_the_shell_example_counts_words(server):
    if not shutil.which("curl"):
        pytest.skip("the shell example needs curl")

    assert (
        server.result(server.submit("word-frequency", {"text": 'To be,\nor "not" to $(be) to'}))
        == b"to 3\nbe 2\nnot 1\nor 1\n"
    )


def test_the_shell_runner_serves_run_after_run(tmp_path):
    jq = find_or_install("jq", "jq")
    environment = {"PATH": f"{clean_environment()['PATH']}:{jq.parent}"}
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    with Server(tmp_path, "--templates", examples, "--local-slots", 1, environment=environment) as server:
        numbers = (360, 97, 600851475143, "seven")
        *good, bad = (server.submit("prime-factors", {"number": number}) for number in numbers)

        assert list(map(server.result, good)) == [b"[2,2,2,3,3,5]", b"[97]", b"[71,839,1471,6857]"]
        assert server.finished(bad)["error"]["cause"] == "Give a whole number from 2 to 10^12."
        assert len({server.get(each)["attempts"][0]["runner"] for each in (*good, bad)}) == 1


def test_the_demo_prints_routes():
    output = run(sys.executable, ROOT / "examples/demo.py", env=clean_environment())

    assert all(order in output for order in WEIGHTS)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed afresh, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("source") / "repository"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.test commit -m test"):
        run("git", *command.split(), cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_example(repository, tmp_path, source):
    uv = [sys.executable, "-m", "uv"]
    requirement = f"git+file://{repository}"
    if source == "wheel":
        run(*uv, "build", "--python", sys.executable, "--out-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(requirement) as wheel:
            assert {name.partition("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {
                "nexus"
            }
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(
        *uv,
        "pip",
        "install",
        "--python",
        tmp_path / "venv/bin/python",
        "-c",
        ROOT / "constraints.txt",
        requirement,
    )
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")

    with Server(tmp_path, "--templates", examples, program=tmp_path / "venv/bin/nexus") as server:
        done = server.cli("submit", "route-optimiser", "--wait", cwd=tmp_path)
        assert server.http.get("/console/app.js").is_success
        assert "Dockerfile, algorithm.py, scenarios.csv" in server.cli("init", "mine", cwd=tmp_path).stdout
        if source == "wheel":
            check_without_extras(server, tmp_path)

    check_plan(json.loads(done.stdout))


def check_without_extras(server, folder):
    config, request = write_stock(folder)

    assert "Wait, mean" in server.cli("simulate", "replay", "--policy", "bestfit").stdout
    assert json.loads(server.cli("place", "-c", config, request).stdout)["name"] == "n2"
    assert "`plots` extra" in server.cli("simulate", "replay", "--report", folder / "page.html").stderr
    assert "`grpc` extra" in server.cli("placement", "serve", "-c", config, "-l", "127.0.0.1:0").stderr
