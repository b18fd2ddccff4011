"""What becomes of a warm pool when its code, its template or its server changes under it."""

import signal
import sys
from collections import Counter

import psutil
import pytest

from nexus.client import RunFailed
from tests.runners.test_functions import failure_of, runner_of
from tests.support.cluster.python_image import oldest_python
from tests.support.manifests import function, template, write_manifests
from tests.support.processes import eventually

EDITED = function("edited", "edited:answer", runners={"max": 1})


def states(nexus):
    return [runner.state for pool in nexus.pools() for runner in pool.runners]


def test_a_run_that_is_submitted_after_an_edit_gets_the_new_code(start_server):
    server, nexus = start_server(EDITED)
    files = {
        "edited.py": "import helper\nLOADED = open('model.txt').read()\n"
        "def answer():\n    import late\n    return [1, helper.N, late.N, LOADED]",
        "helper.py": "N = 1",
        "late.py": "N = 1",
        "model.txt": "1",
    }
    for name, text in files.items():
        (server.folder / "templates" / name).write_text(text)
    first = nexus.submit("edited")
    results = [first.result(90)]

    for name, text in files.items():
        (server.folder / "templates" / name).write_text(text.replace("1", "2"))
        results.append((last := nexus.submit("edited")).result(90))

    assert results == [[1, 1, 1, "1"], [2, 1, 1, "1"], [2, 2, 1, "1"], [2, 2, 2, "1"], [2, 2, 2, "2"]]
    assert runner_of(server, last) == runner_of(server, first)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_package", "ModuleNotFoundError: No module named 'no_such_package'"),
        ("def answer(:", "SyntaxError"),
        ("def other(): pass", "has no attribute 'answer'"),
        ("import ctypes; ctypes.string_at(0)", "killed by signal 11"),
    ],
)
def test_a_function_that_cannot_be_imported_fails_its_runs_until_it_is_mended(start_server, source, cause):
    server, nexus = start_server(EDITED)
    module = server.folder / "templates/edited.py"
    module.write_text(source)

    sweep = nexus.map("edited", [{}] * 500)

    errors = {run.wait().error.cause for run in nexus.as_completed(sweep, 90)}
    assert len(errors) == 1
    assert errors.pop().startswith("edited:answer cannot be imported: ")
    assert cause in failure_of(sweep[0]).error.cause
    assert server.log.count("run_launched") == 1

    module.write_text("def answer(): return 42")
    sweep.retry()

    assert set(sweep.results(90)) == {42}


def test_runs_fail_with_the_cause_when_their_runners_cannot_start(start_server):
    _, nexus = start_server(
        function("absent", "work:echo", command="no-such-python"),
        template("crashing", "echo no licence; exit 1", dispatch={"runners": {}}),
    )
    absent, crashing = (nexus.map(name, [{}] * 20) for name in ("absent", "crashing"))

    assert "'no-such-python' was not found" in failure_of(absent[19]).error.details
    assert failure_of(crashing[19]).error.cause == "Its pool's runners cannot start. no licence"
    eventually(lambda: not nexus.pools())


def test_a_killed_server_executes_nothing_twice(start_server):
    server, nexus = start_server()
    executions = server.folder / "templates/executions"
    sweep = nexus.map("pair", [{"n": n, "seconds": 0.005} for n in range(2000)])

    for count in (200, 900):
        eventually(lambda count=count: executions.exists() and executions.read_text().count("\n") > count)
        server.stop(signal.SIGKILL)
        server.start()

    assert sweep.results(90) == list(range(2000))
    assert Counter(executions.read_text().split()[::2]) == Counter(run.id for run in sweep)


def test_a_runner_that_is_asked_to_stop_finishes_its_run_and_is_replaced(start_server):
    server, nexus = start_server()
    executions = server.folder / "templates/executions"
    sweep = nexus.map("noted", [{"n": n, "seconds": 1} for n in range(2)])
    child = int(eventually(lambda: executions.exists() and executions.read_text().split())[1])

    psutil.Process(child).parent().terminate()

    assert sweep.results(90) == [0, 1]
    assert executions.read_text().count("\n") == 2
    assert runner_of(server, sweep[0]) != runner_of(server, sweep[1])


def test_a_pool_shrinks_to_its_min_and_drains_when_its_template_changes(start_server):
    def warm(**more):
        return function("warm", "work:noted", runners={"min": 1, "max": 2, "idleSeconds": 1}, **more)

    server, nexus = start_server(warm())
    sweep = nexus.map("warm", [{"n": n, "seconds": 1} for n in range(4)])
    sweep.results(90)
    assert len({runner_of(server, run) for run in sweep}) == 2
    eventually(lambda: states(nexus) == ["idle"])
    (old,) = nexus.pools()

    write_manifests(server.folder / "templates", warm(deadline=99))
    eventually(lambda: server.log.count("catalog_loaded") > 1)
    nexus.submit("warm", {"n": 0}).result(90)

    eventually(lambda: old.id not in [pool.id for pool in nexus.pools()] and states(nexus) == ["idle"])


def test_idle_runners_give_their_slots_to_a_job(start_server):
    server, nexus = start_server(template("job"))
    nexus.map("pair", [{"n": n, "seconds": 1} for n in range(2)]).results(90)
    eventually(lambda: states(nexus) == ["idle", "idle"])

    assert nexus.submit("job").wait(30).stage == "COMPLETED"
    assert states(nexus) == ["idle"]
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_the_runner_needs_only_python_3_9(start_server):
    python = str(oldest_python() / "usr/local/bin/python3")
    names = ("python-version", "about-itself", "accident", "value")
    _, nexus = start_server(*(function(name, command=python) for name in names))
    first = nexus.submit("python-version")

    assert first.result(90) == [3, 9] != list(sys.version_info[:2])
    assert nexus.submit("about-itself", after=first).result(90)["inputs"] == [[3, 9]]
    assert nexus.submit("value", {"kind": "bytes"}).result(90) == b"\x00\xff"
    with pytest.raises(RunFailed, match="KeyError: 'typo'"):
        nexus.submit("accident", {"kind": "typo"}).result(90)
