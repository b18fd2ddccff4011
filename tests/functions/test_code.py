"""Shipping code and requirements, and the record of what ran."""

import csv
import io
import json
import subprocess
import sys
import textwrap
import threading

import pytest

from nexus.client import Client, Env, Refused, RunFailed
from tests.functions.conftest import HERE, cli, work, write_templates, write_wheel
from tests.support.nexus import Server, clean_environment

MODEL = """
from helpers.words import WORD

def say(zip="", n=0, door: str = ""):
    return [WORD, zip, n, door]
"""


def write(folder, **sources):
    for name, source in sources.items():
        (path := folder / f"{name.replace('__', '/')}.py").parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))
    return folder


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.run(
        ["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


def test_an_edit_reaches_the_same_warm_runner_and_each_run_records_its_code(server, nexus, tmp_path):
    write(tmp_path, model=MODEL, helpers__words="WORD = 'one'")
    git(tmp_path, "init"), git(tmp_path, "add", "."), git(tmp_path, "commit", "-m", "First")

    def run():
        return json.loads(cli(server, "run", "model.py:say", "--wait", "--json", cwd=tmp_path).stdout)

    first, _, second = run(), write(tmp_path, helpers__words="WORD = 'two'"), run()

    assert [nexus.run(each["id"]).result()[0] for each in (first, second)] == ["one", "two"]
    assert first["attempts"][0]["runner"] == second["attempts"][0]["runner"]
    assert first["code"]["sha256"] != second["code"]["sha256"]
    commit = git(tmp_path, "rev-parse", "HEAD").strip()
    assert [(each["code"]["commit"], each["code"]["dirty"]) for each in (first, second)] == [
        (commit, False),
        (commit, True),
    ]
    assert "with uncommitted changes" in cli(server, "get", second["id"]).stdout
    assert nexus.run(first["id"]).retry().result()[0] == "one"


def test_a_sweep_keeps_one_version_and_its_export_says_which(server, tmp_path):
    write(tmp_path, model=MODEL, helpers__words="WORD = 'one'")
    (tmp_path / "rows.csv").write_text("zip,n,door\n1234,1,7\n0123,2,8\n")
    each = ["run", "model.py:say", "--each", "rows.csv"]
    server.http.post("/api/v1/queues/default/pause")
    try:
        sweep = cli(server, *each, cwd=tmp_path).stdout
        assert cli(server, *each, cwd=tmp_path).stdout == sweep
        write(tmp_path, helpers__words="WORD = 'two'")
        assert "its code has changed since it began" in cli(server, *each, cwd=tmp_path).stderr
    finally:
        server.http.post("/api/v1/queues/default/resume")

    rows = list(
        csv.DictReader(io.StringIO(cli(server, "results", sweep.strip(), "--wait", "--format", "csv").stdout))
    )

    assert [json.loads(row["result"]) for row in rows] == [["one", "1234", 1, "7"], ["one", "0123", 2, "8"]]
    assert [(row["code.function"], len(row["code.sha256"])) for row in rows] == [("model:say", 64)] * 2


def test_a_result_is_reused_only_for_the_same_code(server, nexus, tmp_path):
    def run():
        arguments = ["run", "model.py:say", "--template", "remembering", "--wait", "--json"]
        return json.loads(cli(server, *arguments, cwd=tmp_path).stdout)["memoOf"]

    write(tmp_path, model=MODEL, helpers__words="WORD = 'one'")
    assert [run(), bool(run())] == [None, True]
    write(tmp_path, helpers__words="WORD = 'two'")
    assert run() is None

    first, again = nexus.submit("own").wait(), nexus.submit("own").wait()
    waiting = nexus.submit("own", {"n": 1}, after=(gate := nexus.submit(work.use, {"seconds": 1}, env=HERE)))
    (server.templates / "own/model.py").write_text('WORD = "second"\ndef word(n=0):\n    return WORD\n')
    assert (again.memo_of, again.code) == (first.id, first.code)
    assert (nexus.submit("own").result(), gate.result(), waiting.result()) == ("second", 0, "first")


def test_a_local_template_without_shipped_code_records_its_files(server, nexus):
    def digests():
        return [nexus.submit(name).wait().code.sha256 for name in ("plain", "plain-job")]

    before = digests()
    (server.templates / "plain.py").write_text("def one():\n    return 1.0\n")

    assert before[0] == before[1] is not None
    assert set(digests()).isdisjoint(before)


def test_requirements_are_installed_once_and_a_failure_is_said_plainly(server, nexus, tmp_path):
    (tmp_path / "requirements.txt").write_text("# Ours\r\n" + "\r\n".join(write_wheel(tmp_path)), "utf-16")
    env = Env(code=HERE.code, requirements=tmp_path / "requirements.txt")

    assert nexus.map(work.needs, [{"module": "tiny"}] * 20, env=env).results() == [["1.0", 0]] * 20
    next(tmp_path.glob("*.whl")).unlink()
    elsewhere = Env("remembering", None, env.requirements)  # It has another pool, and other code.
    assert nexus.submit(lambda: __import__("tiny").VERSION, env=elsewhere).result() == "1.0"
    with pytest.raises(
        RunFailed, match=r"No module named 'tiny'. It is not in the folder that was shipped, and not"
    ):
        nexus.submit(work.needs, {"module": "tiny"}, env=HERE).result()
    failed = nexus.map(
        work.square, [{"x": 1}] * 50, env=Env(code=HERE.code, requirements=["--no-index", "absent"])
    )
    (cause,) = {each.info.error.cause for each in failed.results(return_exceptions=True)}
    assert cause == "The requirements cannot be installed: No matching distribution found for absent"


def test_a_script_and_a_notebook_send_their_functions(server, tmp_path):
    from jupyter_client.manager import start_new_kernel

    source = """
        from nexus.client import Client, current_run
        from helpers.words import WORD

        LIMIT = 2

        class Model:
            pass

        def fit(n):
            return Model()

        def check(n):
            import multiprocessing
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert isinstance(pool.map(fit, [1])[0], Model)
            current_run().report(n=n)
            import helpers.words
            assert n < LIMIT, helpers.words.WORD
            return WORD

        with Client() as nexus:
            print(*nexus.map(check, [{"n": 1}, {"n": 2}]).results(return_exceptions=True))
    """
    write(tmp_path, script=source, helpers__words="WORD = 'one'")
    home = {name: str(tmp_path / ".home") for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR")}
    options = {
        "cwd": tmp_path,
        "env": clean_environment(NEXUS_URL=server.url, NEXUS_TOKEN=server.token, **home),
    }
    outputs = [
        subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, **options).stdout
    ]
    manager, kernel = start_new_kernel(**options)
    try:
        said = []
        kernel.execute_interactive(textwrap.dedent(source), output_hook=said.append, timeout=120)
        outputs.append("".join(each["content"].get("text", "") for each in said))
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)

    for output in outputs:
        assert output.startswith("one Run ")
        assert "assert n < LIMIT, helpers.words.WORD" in output
        assert "AssertionError: one" in output


def test_mistakes_are_refused_with_their_cause(server, nexus, tmp_path):
    lock = threading.Lock()
    with pytest.raises(Refused, match=r"cannot be sent, because of something that it uses .*lock"):
        nexus.submit(lambda: lock.locked(), env=HERE)
    with pytest.raises(Refused, match="Template plain does not run your own code"):
        nexus.submit(work.square, env=Env("plain", HERE.code))
    with pytest.raises(Refused, match="Template python has no code of its own"):
        nexus.submit("python")
    with pytest.raises(Refused, match="`memory` needs a unit"):
        nexus.submit(work.square, env=Env(code=None, memory=512))
    write(
        tmp_path,
        model=MODEL,
        broken="def f(:",
        eager="from nexus.client import Client\nClient.local()\nf = 1",
    )
    said = {
        name: cli(server, "run", name, "--wait", cwd=tmp_path).stderr
        for name in ("model.py:sey", "model.py:say", "broken.py:f", "eager.py:f")
    }
    assert "model.py has no function sey. Did you mean 'say'?" in said["model.py:sey"]
    assert (
        "model:say cannot be imported: ModuleNotFoundError: No module named 'helpers'" in said["model.py:say"]
    )
    assert "broken:f cannot be imported: SyntaxError" in said["broken.py:f"]
    assert 'put it under `if __name__ == "__main__":`' in said["eager.py:f"]


def test_running_ones_own_code_needs_authentication(tmp_path):
    with Server(tmp_path, "--templates", write_templates(tmp_path / "templates")) as open_server:
        with Client(open_server.url) as nexus, pytest.raises(Refused, match="needs authentication"):
            nexus.submit(work.square, {"x": 1}, env=HERE)
        assert open_server.result(open_server.submit("own")) == b'"first"'
