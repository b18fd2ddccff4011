"""A caller learns neither the values of variables, nor anything about runs that it may not read."""

from contextlib import ExitStack

import pytest

from tests.support.manifests import asking, queue, template, write_manifests
from tests.support.nexus import Server, bearer
from tests.support.processes import eventually

PASSWORD = {"environmentVariables": [{"name": "PASSWORD", "value": "swordfish"}]}
HOLD = 'env > "$NEXUS_RUN_ID.tmp"; mv "$NEXUS_RUN_ID.tmp" "$NEXUS_RUN_ID.env"; exec sleep 600'
MANIFESTS = [
    queue("shared", quota={"cpu": "8"}),
    queue("other"),
    template("ours", HOLD, computeResources=asking(2), runtimeEnvironment=PASSWORD),
    template("theirs", HOLD, computeResources=asking(5)),
    template("broken", runtimeEnvironment={"environmentVariables": [{"name": "PIN", "value": 271828}]}),
]
TOKENS = {
    "viewer": ["--role", "viewer"],
    "submitter": [],
    "by-algorithm": ["--algorithm", "ours"],
    "by-queue": ["--queue", "other"],
    "queue-operator": ["--role", "operator", "--queue", "shared"],
    "algorithm-operator": ["--role", "operator", "--algorithm", "ours"],
}


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    """In the queue `shared`, each algorithm has one run going, and more that wait, are held or have ended."""
    folder = tmp_path_factory.mktemp("privacy")
    with ExitStack() as stack:
        url = f"sqlite:///{folder}/nexus.db"
        if request.param == "postgresql":
            url = stack.enter_context(request.getfixturevalue("postgresql").database())
        flags = ["--templates", write_manifests(folder / "templates", *MANIFESTS), "--database-url", url]
        server = stack.enter_context(Server(folder, "--auth", *flags, "--local-slots", 9))
        server.sign_in()
        server.of = {name: bearer(server.new_token(name, *limits)) for name, limits in TOKENS.items()}
        theirs, server.ours = (
            server.started(server.submit(name, queue="shared"))["id"] for name in ("theirs", "ours")
        )
        server.of["attempt"] = bearer(server.variables_of(server.ours)["NEXUS_TOKEN"])
        *_, server.waiting = (server.submit(name, queue="shared") for name in ("theirs", "theirs", "ours"))
        server.submit("theirs", queue="shared", after=[theirs])
        server.cancel(server.submit("theirs", queue="shared"))
        yield server


def read(server, caller, path):
    answer = server.http.get(f"/api/v1/{path}", headers=server.of[caller])
    assert answer.status_code == 200, answer.text
    return answer.json()


@pytest.mark.parametrize("caller", [*TOKENS, "attempt"])
def test_only_an_operator_of_the_algorithm_sees_the_values_of_its_variables(server, caller):
    run = f"ours/requests/{server.ours}"
    paths = ["/api/v1/templates", "/api/v1/templates/ours"]
    paths += [f"/algorithm/v1/metadata/{run}", f"/algorithm/v1/buffer/{run}"]

    answers = [server.http.get(path, headers=server.of[caller]).text for path in paths]

    assert ["swordfish" in each for each in answers] == [caller == "algorithm-operator"] * 4
    assert any('"name":"PASSWORD"' in each for each in answers)
    assert all("swordfish" in server.http.get(path).text for path in paths)


def test_the_fault_of_a_variable_does_not_quote_its_value(server):
    (problem,) = read(server, "viewer", "templates")["problems"]

    assert problem["reason"] == "must be text: put it in quotes"


@pytest.mark.parametrize(
    ("caller", "expected"),
    [
        ("viewer", [3, 1, 2, {"cpu": "7", "memory": "2Gi"}]),
        ("queue-operator", [3, 1, 2, {"cpu": "7", "memory": "2Gi"}]),
        ("by-algorithm", [1, 0, 1, {"cpu": "2", "memory": "1Gi"}]),
    ],
)
def test_a_queue_counts_the_runs_that_the_caller_may_read(server, caller, expected):
    (shared,) = [each for each in read(server, caller, "queues")["items"] if each["name"] == "shared"]

    assert [shared[field] for field in ("waiting", "held", "running", "used")] == expected


def test_a_shard_counts_the_runs_that_the_caller_may_read(server):
    callers = ("viewer", "by-algorithm", "by-queue")

    assert [read(server, each, "shards")["items"][0]["running"] for each in callers] == [2, 1, 0]


def test_activity_counts_the_runs_that_the_caller_may_read(server):
    def peaks(caller):
        points = read(server, caller, "activity?minutes=10")["points"]
        return [max(point[field] for point in points) for field in ("waiting", "running", "cancelled")]

    eventually(lambda: peaks("viewer") == [4, 2, 1], 60)

    assert (peaks("by-algorithm"), peaks("by-queue")) == ([1, 1, 0], [0, 0, 0])


def test_why_tells_neither_the_place_behind_others_runs_nor_their_use(server):
    full, limited = (read(server, each, f"runs/{server.waiting}/why") for each in ("viewer", "by-algorithm"))

    assert (full["position"], "has 1 CPU left" in full["answer"]) == (3, True)
    assert limited["answer"] == (
        "1st among the runs that you may read in queue shared, "
        "which has too little left of its quota of 8 CPUs."
    )
    reasons = [
        read(server, "by-algorithm", f"runs/{server.waiting}"),
        *read(server, "by-algorithm", "runs")["items"],
    ]
    assert not any("1 CPU left" in run["reason"] for run in reasons)


def test_a_sweep_does_not_tell_how_many_rows_are_hidden(server):
    sweep = server.http.post("/api/v1/sweeps", json={"algorithm": "theirs", "rows": 3}).json()["id"]
    runs = [
        {"algorithm": "theirs", "dryRun": True, "queue": each} for each in ("other", "default", "default")
    ]
    assert server.http.post("/api/v1/runs/batch", json={"runs": runs, "sweep": sweep}).status_code == 202

    assert [read(server, each, f"sweeps/{sweep}")["rows"] for each in ("viewer", "by-queue")] == [3, 1]
