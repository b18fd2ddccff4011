import base64
import csv
import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from nexus.errors import InvalidRequest
from nexus.simulator.fleet import read_fleet
from nexus.simulator.rows import Reader
from nexus.simulator.workload import read_workload
from tests.support.manifests import queue
from tests.support.nexus import clean_environment, nexus

ROOT = Path(__file__).parents[2]
ONE_SLOT = {"shards": [{"name": "local", "slots": 1}]}


def cluster(count=1, cpus=4, **more):
    return {
        "shards": [{"name": "east", "nodes": [{"name": "n", "count": count, "allocatable": {"cpu": cpus}}]}],
        **more,
    }


@pytest.fixture
def replay(tmp_path):
    def play(fleet, workload, *flags):
        (tmp_path / "fleet.yaml").write_text(yaml.safe_dump(fleet))
        (tmp_path / "day.csv").write_text("\n".join(workload.split()))
        done = nexus(
            "simulate", "replay", "day.csv", "--fleet=fleet.yaml", "--runs=runs.csv", *flags, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        with (tmp_path / "runs.csv").open() as file:
            done.runs = list(csv.DictReader(file))
        done.waits = [each["wait"] and float(each["wait"]) for each in done.runs]
        return done

    return play


def test_priority_startup_and_the_figures_of_a_workload_that_can_be_worked_by_hand(replay):
    workload = "name,submitted,duration,priority,startup,started a,0,10,,1,1 b,2,5,,,11 c,4,4,1,,16"

    done = replay(ONE_SLOT, workload, "--policy=default", "--json")

    found = json.loads(done.stdout)["default"]
    assert done.waits == [1, 13, 7]
    assert found["wait"] == {"runs": 3, "mean": 7, "p50": 7, "p90": 13, "p95": 13, "p99": 13, "max": 13}
    assert (found["makespan"], found["utilisation"]) == (20, {"slots": 100})
    assert (found["fidelity"]["wait_error"]["mean"], found["fidelity"]["most_places_off"]) == (3, 1)


def test_a_replay_shows_what_preemption_gains_and_loses(replay):
    workload = "submitted,duration,priority,preemptible,shutdown 0,100,,true,2 10,20,5,,"

    preempting, plain = (
        replay(ONE_SLOT, workload, "--policy=default", "--json", *more) for more in ([], ["--no-preemption"])
    )

    found = json.loads(preempting.stdout)["default"]
    assert (preempting.waits, plain.waits) == ([0, 2], [0, 90])
    assert (found["preemptions"], found["work_lost"], found["wait_by_priority"]["5"]["p95"]) == (1, 10, 2)


def test_a_policy_file_can_change_the_queues(replay, tmp_path):
    (tmp_path / "tilted.yaml").write_text(yaml.safe_dump_all([queue("a", weight=3), {}]))
    workload = "submitted,duration,cpu,queue " + "0,10,1,a 0,10,1,b " * 12

    done = replay(cluster(), workload, "--policy=default", "--policy=tilted.yaml", "--json")

    at_once = [(each["policy"], each["queue"]) for each in done.runs if float(each["wait"]) == 0]
    assert (at_once.count(("default", "a")), at_once.count(("tilted.yaml", "a"))) == (2, 3)
    assert [each["fairness"] for each in json.loads(done.stdout).values()] == [1, 1]


def test_a_large_run_is_passed_only_until_its_shard_is_reserved_and_says_so(replay):
    workload = "name,submitted,duration,cpu first,0,30,1 large,1,5,4 " + " ".join(
        f"s{at},{at},30,1" for at in range(20, 200, 20)
    )

    done = replay(cluster(reserveAfterSeconds=50), workload, "--policy=default", "--explain=large")

    assert done.waits[:5] == [0, 69, 0, 0, 15]
    assert "shard east (reserved for this run): 0 of 1 nodes have 4 free CPUs" in done.stdout
    assert re.search(
        r"filter +NodeResourcesFit +passed.*score +LeastAllocated +0 x 1.*\n +n +400 +100",
        done.stdout,
        re.DOTALL,
    )


def test_a_policy_chooses_nodes_only_as_an_extender(replay):
    workload = "submitted,duration,cpu 0,99,1 1,99,1 2,9,4"

    assert replay(cluster(2), workload, "--policy=MostAllocated").waits == [0, 0, 97]
    assert replay(cluster(2), workload, "--policy=MostAllocated", "--extender").waits == [0, 0, 0]


def test_a_parent_lends_its_slot_and_an_unseen_shard_is_bounded_by_max_pending(replay):
    assert replay(
        ONE_SLOT, "name,submitted,duration,parent a,0,9, b,1,2,a c,1,2,", "--policy=default"
    ).waits == [0, 0, 8]
    unseen = {"shards": [{"name": "far", "maxPending": 2}]}
    assert replay(unseen, "submitted,duration,startup " + "0,99,5 " * 3, "--policy=default").waits == [
        5,
        5,
        10,
    ]


def test_runs_that_never_start_are_explained_and_names_stay_text(replay, tmp_path):
    done = replay(
        cluster(), "name,submitted,duration,cpu,queue =1+1,0,1,9,<b> b,0,1,1,<b>", "--report=page.html"
    )

    page = (tmp_path / "page.html").read_text()
    assert "no node there would fit it even if all other runs ended" in done.stderr
    assert (done.runs[0]["name"], done.waits[:2]) == ("'=1+1", ["", 0])
    assert ("<b>" in page, "//" in re.sub("base64,.*?>", "", page), "Never started" in page) == (
        False,
        False,
        True,
    )
    plots = [base64.b64decode(each) for each in re.findall(r'base64,(.*?)"', page)]
    assert [b"MostAllocated" in each for each in plots] == [True] * 3


def test_the_sample_needs_no_argument_and_neither_a_repeat_nor_a_question_changes_it(tmp_path):
    policy = {"filters": [{"name": "tests.plugins.samples:Moody"}], "scorers": [{"name": "random"}]}
    (tmp_path / "moody.json").write_text(json.dumps(policy))

    def waits(*flags):
        done = nexus(
            "simulate", "replay", "--policy=moody.json", "--extender", "--json", *flags, cwd=tmp_path
        )
        return json.loads(done.stdout)["moody.json"]["wait"]

    assert waits() == waits("--explain=train-40") != waits("--seed=2")


def test_answers_without_a_promise_expire_as_they_do_in_production(replay):
    unseen = {"shards": [{"name": name} for name in "abc"]}

    done = replay(
        unseen, "submitted,duration " + " ".join(f"{at},1" for at in range(0, 90, 3)), "--policy=random"
    )

    assert {each["shard"] for each in done.runs} == set("abc")


def test_runs_that_fit_are_found_behind_any_number_that_do_not(replay):
    done = replay(
        cluster(40), "submitted,duration,cpu " + "0,9,4001m " * 600 + "0,9,4 " * 40, "--policy=default"
    )

    assert done.waits == [""] * 600 + [0] * 40


def test_a_child_that_comes_before_its_parent_is_taken_with_a_note(replay):
    assert (
        "have none: 1, from line 2"
        in replay(ONE_SLOT, "name,submitted,duration,parent a,0,1,b b,1,1,").stderr
    )


def test_a_workload_reads_the_same_however_it_was_saved(tmp_path):
    clean, saved = tmp_path / "clean.csv", tmp_path / "saved.csv"
    clean.write_text("name,submitted,duration,cpu,memory,queue\na,5,1.5,500m,1Gi,x\nb,65,5400,2,1024,x\n")
    rows = "My day\n\nName;Submitted;Duration;CPU;Memory;Queue\nb;2027-01-31 18:01;1h 30m;2;1Ki;X\n"
    rows += ";;;;;\na;2027-01-31T19:00+01:00;1,5;0,5;1Gi;x\n"
    saved.write_text(rows, encoding="utf-16", newline="\r\n")

    assert read_workload(saved, Reader(note=print)) == read_workload(clean)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("submitted,cpu 0,1", "line 1: there is no column duration"),
        (
            "submitted,duration 0,1 31/01/2027,1",
            "line 3: `submitted`: '31/01/2027' is neither seconds nor a time",
        ),
        ("submitted,duration 0,1 2027-01-31,1", "line 3: give all of"),
        ("submitted,duration 0,-1", "line 2: `duration`: Input should be greater"),
        ("submitted,duration,memory 0,1,4GB", "line 2: `memory`: '4GB' is not a quantity"),
        ("submitted,duration,gpu 0,1,0.5", "line 2: `gpu`: a cluster hands out whole GPUs"),
        ("name,submitted,duration a,0,1 a,0,1", "line 3: the name 'a' is in line 2 too"),
        ("submitted,duration 46418.75,9 46419.8125,9", "line 2: `submitted` may be a spreadsheet's dates"),
        ("submitted,duration 20270131,9 20270201,9", "line 2: `submitted` may be a spreadsheet's dates"),
        ("submitted,duration,started 5,1,4", "line 2: it is `started` before"),
        ('submitted,duration,resources 0,1,{"cpu":1}', "line 2: `resources`: `cpu` does not belong here"),
        (
            'submitted,duration,constraints 0,1,{"tolerations":[{"keey":""}]}',
            "line 2: .*`keey` is not a known",
        ),
        (
            'submitted,duration,constraints 0,1,{"taints":1}',
            "line 2: `constraints`: .*unknown field `taints`",
        ),
    ],
)
def test_a_bad_workload_is_refused_by_line(tmp_path, workload, message):
    (tmp_path / "day.csv").write_text("\n".join(workload.split()))

    with pytest.raises(InvalidRequest, match=f"day.csv, {message}"):
        read_workload(tmp_path / "day.csv")


@pytest.mark.parametrize(
    ("fleet", "message"),
    [
        ("shards: [{name: a}, {name: a}]", "shards: two are named a"),
        ("shards: [{name: a, slots: 1, maxPending: 1}]", r"shards\[0\]: give `slots` for a local shard"),
        (
            "shards: [{name: a, nodes: [{name: n, allocatable: {gpu: 1}}]}]",
            r"nodes\[0\].allocatable: `gpu` is not",
        ),
        ("shards: [{name: a, nodes: [{name: n, count: 999999, allocatable: {}}]}]", "100,000 nodes"),
        ("{shards: [{name: a}], queues: {q: {weight: 0}}}", "queues.q.weight"),
        ("shards:\n - name: [", "line 2"),
    ],
)
def test_a_bad_fleet_is_refused_by_field(tmp_path, fleet, message):
    (tmp_path / "fleet.yaml").write_text(fleet)

    with pytest.raises(InvalidRequest, match=message):
        read_fleet(tmp_path / "fleet.yaml")


@pytest.mark.slow
def test_the_learned_scorer_works_as_written(tmp_path):
    page = (ROOT / "docs/how-to/train-a-scorer.md").read_text()
    steps = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[:2]
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    done = subprocess.run(
        ["sh", "-ec", "".join(steps)], cwd=tmp_path, env=clean_environment(), capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    default, *_, learned = re.findall(r"([\d.]+) min", re.findall("Wait, mean.*", done.stdout)[0])
    assert float(learned) < float(default)
