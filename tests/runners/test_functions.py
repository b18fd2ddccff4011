"""The Python runner on the local shard, behind real servers of both hosts."""

import json
import math
import tempfile
from pathlib import Path

import psutil
import pytest

from nexus.client import RunFailed
from tests.support.processes import eventually


def failure_of(run):
    with pytest.raises(RunFailed) as raised:
        run.result(90)
    return raised.value.info


def runner_of(server, run):
    return server.get(run.id)["attempts"][-1]["runner"]


def test_a_map_is_executed_by_one_process_and_keeps_its_order(nexus):
    rows = [{"n": n, "text": "é\n\0"} for n in range(3000)]

    assert nexus.map("echo", rows).results(90) == rows
    assert len(set(nexus.map("process", [{}] * 200).results(90))) == 1


def test_a_runner_does_not_grow_with_the_runs_that_it_executes(nexus):
    (process_id,) = set(nexus.map("process", [{}] * 1000).results(90))
    before = psutil.Process(process_id).memory_info().rss

    assert set(nexus.map("process", [{}] * 5000).results(90)) == {process_id}

    assert psutil.Process(process_id).memory_info().rss - before < 1 << 20


def test_each_run_and_its_subprocesses_see_its_own_variables_even_if_the_last_run_changed_them(nexus):
    sweep = nexus.map(
        "variables", [{"spoil": how} for how in (None, "change", "clear", "replace", None, None)]
    )

    results = sweep.results(90)

    assert results == [[run.id] * 4 + results[0][4:] for run in sweep]


def test_a_worker_process_that_outlives_its_run_submits_for_the_current_one_and_leaves_no_file(server, nexus):
    sweep = nexus.map("delegating", [{"n": n} for n in range(3)])

    children = sweep.results(90)

    assert [server.get(child)["parent"] for child in children] == [run.id for run in sweep]
    folders = (server.folder, Path(tempfile.gettempdir()))
    assert [*folders[0].rglob("nexus-requests-*"), *folders[1].glob(f"nexus-requests-{sweep[2].id}*")] == []
    assert [nexus.run(child).result(90) for child in children] == [{"n": n} for n in range(3)]


def test_a_run_on_a_runner_is_an_ordinary_run_and_its_runner_is_not_listed(server, nexus):
    run = nexus.submit("echo", {"n": 1}, tag="ordinary")
    run.result(90)

    shown = server.get(run.id)
    (attempt,) = shown["attempts"]
    assert server.messages(run.id)[1:] == [
        f"Runner {attempt['runner']} on shard local took it.",
        "The algorithm returned its result.",
    ]
    assert shown["receivedAt"] <= attempt["startedAt"] <= attempt["endedAt"]
    assert attempt["runner"] not in [each["id"] for each in server.runs(algorithm="echo")]
    eventually(lambda: "imported" in server.logs(attempt["runner"]))
    run.delete()


def test_each_run_has_its_own_log_without_its_token(server, nexus):
    sweep = nexus.map("chatty", [{"word": f"w{n}", "lines": 2} for n in range(50)])
    sweep.results(90)

    for n in (0, 25, 49):
        assert server.logs(sweep[n].id) == f"w{n} 0\nw{n} 1\nby the descriptor\ntoken [redacted]"


def test_a_long_log_is_whole_and_can_be_followed_while_the_run_goes_on(server, nexus):
    run = nexus.submit("chatty", {"word": "x" * 50, "lines": 60_000, "then_wait_for": "go"})
    eventually(lambda: server.get(run.id)["startedAt"])
    eventually(lambda: server.logs(run.id).endswith("by the descriptor\n"))
    assert server.get(run.id)["stage"] == "RUNNING"

    (server.folder / "templates/go").touch()

    assert "".join(run.logs()).splitlines()[:-2] == [f"{'x' * 50} {n}" for n in range(60_000)]


def test_an_exception_fails_its_run_with_the_traceback_and_is_not_retried(server, nexus):
    run = nexus.submit("accident", {"kind": "typo"})

    error = failure_of(run).error
    assert error.cause == "KeyError: 'typo'"
    assert error.details.splitlines()[1].startswith('  File "')
    assert "work.py" in error.details.splitlines()[1]
    assert server.get(run.id)["attempt"] == 1
    assert server.logs(run.id).startswith("before the typo\nTraceback")


def test_maximum_retries_are_spent_and_a_fatal_code_spends_none(server, nexus):
    kinds = [{"kind": "typo", "until_attempt": 3}, {"kind": "typo"}, {"kind": "exit3"}]
    mended, hopeless, fatal = (nexus.submit("retried", each) for each in kinds)

    assert mended.result(90) == "fine"
    assert failure_of(hopeless).error.cause == "KeyError: 'typo'"
    assert failure_of(fatal).error.cause == "The function exited with code 3 instead of returning."
    assert [server.get(each.id)["attempt"] for each in (mended, hopeless, fatal)] == [3, 3, 1]


@pytest.mark.parametrize(
    ("kind", "cause"), [("segfault", "killed by signal 11"), ("exit0", "exited with code 0 instead of")]
)
def test_a_crash_fails_that_run_alone_and_spares_the_runner(server, nexus, kind, cause):
    sweep = nexus.map("accident", [{"kind": kind if n == 30 else "none"} for n in range(60)])

    assert cause in failure_of(sweep[30]).error.cause
    assert [run.result(90) for run in sweep if run != sweep[30]] == ["fine"] * 59
    assert server.logs(sweep[30].id).startswith(f"before the {kind}")
    assert runner_of(server, sweep[29]) == runner_of(server, sweep[59])


def test_a_run_that_keeps_killing_its_runner_fails_in_the_end_and_its_neighbours_do_not(nexus):
    sweep = nexus.map("accident", [{"kind": "murder" if n == 20 else "none"} for n in range(40)])

    assert failure_of(sweep[20]).error.kind == "runner-lost"
    assert [run.result(90) for run in sweep if run != sweep[20]] == ["fine"] * 39


def test_a_deadline_is_for_each_run(server, nexus):
    late, next_one = nexus.map("brief", [{"kind": "hang"}, {}])

    assert failure_of(late).stage == "DEADLINE_EXCEEDED"
    assert next_one.result(90) == "fine"
    assert runner_of(server, late) == runner_of(server, next_one)


def test_a_cancel_stops_the_function_and_what_it_started(server, nexus):
    run = nexus.submit("with-helper")
    eventually(lambda: server.get(run.id)["startedAt"])
    processes = [psutil.Process(int(each)) for each in eventually(lambda: server.logs(run.id).split())]
    assert f"Running on runner {runner_of(server, run)}" in server.get(run.id)["reason"]

    run.cancel()

    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))
    eventually(lambda: server.get(run.id)["attempts"][0]["state"] == "REMOVED")
    assert not server.get(runner_of(server, run))["finished"]


def test_values_that_json_lacks_are_stored_or_refused_by_name(nexus):
    def result(kind):
        return nexus.submit("value", {"kind": kind}).result(90)

    assert (result("none"), result("bytes"), result("large")) == (None, b"\x00\xff", "x" * 100_000)
    assert result("record") == {"x": 1, "day": "2027-01-31"}
    assert result("infinite") == math.inf
    assert "it holds a set" in failure_of(nexus.submit("value", {"kind": "set"})).error.cause
    assert nexus.submit("asynchronous", {"n": 1}).result(90) == 2


def test_current_run_works_inside_the_function_with_large_parameters_and_inputs(nexus):
    first, parameters = nexus.submit("echo", {"a": 1}), {"text": "y" * 100_000}
    second = nexus.submit("about-itself", parameters, after=first)

    assert second.result(90) == {
        "id": second.id,
        "attempt": 1,
        "parameters": parameters,
        "inputs": [{"a": 1}],
    }
    assert nexus.submit("about-itself").result(90)["inputs"] == []


def test_max_runs_of_one_gives_each_run_a_new_process(nexus):
    assert len(set(nexus.map("fresh", [{}] * 8).results(90))) == 8


def test_runs_that_were_fetched_behind_a_slow_one_do_not_wait_for_it(server, nexus):
    sweep = nexus.map("pair", [{"n": n, "seconds": 600 * (n == 300)} for n in range(600)])

    others = nexus.as_completed([run for run in sweep if run != sweep[300]], 90)
    assert sorted(run.result() for run in others) == [n for n in range(600) if n != 300]
    sweep.cancel()
    executed = (server.folder / "templates/executions").read_text().split()[::2]
    assert sorted(executed) == sorted(run.id for run in sweep)


def test_parents_that_fill_the_pool_and_every_slot_do_not_starve_their_children(nexus):
    assert nexus.map("family", [{"depth": 2}] * 3).results(120) == [4] * 3


def test_a_result_is_reused_until_the_functions_module_is_edited(server, nexus):
    first = nexus.submit("memoized")
    first.result(90)
    assert nexus.submit("memoized").wait(90).memo_of == first.id

    module = server.folder / "templates/work.py"
    module.write_text(module.read_text())

    assert nexus.submit("memoized").result(90) != first.result()


def test_the_command_the_client_and_the_metrics_show_the_pool(server, nexus):
    holding, waiting = nexus.map("noted", [{"n": 0, "seconds": 600}] * 2)
    eventually(lambda: server.get(holding.id)["startedAt"])
    server.reason_mentions(waiting.id, "its pool has 1 runner at work, which is its max")

    (pool,) = (each for each in nexus.pools() if each.algorithm == "noted")
    assert (pool.waiting, pool.max, [(each.state, each.holding) for each in pool.runners]) == (
        1,
        1,
        [("busy", 1)],
    )
    shown = server.cli("runners", "--token", server.token).stdout
    assert f"Pool {pool.id}: noted in queue default, for token:admin. Waiting runs: 1." in shown
    assert f"{pool.runners[0].id}  busy" in shown
    assert server.cli("why", waiting.id, "--token", server.token).stdout.startswith("1st in its pool")
    line = 'nexus_pool_runners{algorithm="noted",queue="default",state="busy"} 1.0'
    eventually(lambda: line in server.http.get("/metrics").text)

    stranger = server.new_token("stranger", "--role", "viewer", "--algorithm", "value")
    assert all(
        each["algorithm"] == "value"
        for each in json.loads(server.cli("runners", "--json", "--token", stranger).stdout)["items"]
    )
    holding.cancel()
    waiting.cancel()
