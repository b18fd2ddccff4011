import csv
import io
import json
import os
import pty
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.nexus import NEXUS, Server, clean_environment, nexus

pytestmark = pytest.mark.slow


def records(done):
    return list(map(json.loads, done.stdout.splitlines()))


def on_a_terminal(server, *arguments):
    ours, theirs = pty.openpty()
    variables = clean_environment(NEXUS_URL=server.url, TERM="xterm", COLUMNS="150")
    with subprocess.Popen([NEXUS, *map(str, arguments)], stdout=theirs, stderr=theirs, env=variables):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How Linux says that the other side has closed.
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    return shown.decode()


def test_a_spreadsheet_is_run_mended_retried_and_exported(server, tmp_path):
    mended, file = tmp_path / "mended", tmp_path / "rows.csv"
    file.write_text("Scenarios\n\nN;Rate\n3;1,50\n4;\n013;2\n")
    command = ["submit", "square", "--each", file, "-p", f"code={mended}", "--max-parallel", 2, "--wait"]

    first = server.cli(*command)

    assert first.returncode == 1
    assert [(each["row"], each["stage"], each["result"]) for each in records(first)] == [
        (1, "FAILED", None), (2, "COMPLETED", {"square": 16}), (3, "FAILED", None),
    ]  # fmt: skip
    assert '"n":3,"rate":1.50}' in first.stdout
    assert re.findall(r"1 FAILED: (.*)\n    row (.);", first.stderr) == [
        ("3 is unlucky", "1"),
        ("13 is unlucky", "3"),
    ]
    sweep = re.findall(r"Sweep (\S+):", first.stderr)[0]

    mended.touch()
    retries = server.cli("retry", "--sweep", sweep).stdout.split()
    exported = server.cli("results", "--sweep", sweep, "--format", "csv", "--wait")

    table = list(csv.DictReader(io.StringIO(exported.stdout)))
    assert (exported.returncode, [row["result.square"] for row in table]) == (0, ["9", "16", "169"])
    assert [row["id"] for row in table] == [retries[0], records(first)[1]["id"], retries[1]]
    afresh = server.cli(*command)
    assert {each["id"] for each in records(afresh)}.isdisjoint(row["id"] for row in table)
    assert afresh.returncode == 0


def test_a_file_longer_than_a_batch_is_checked_whole_and_then_numbered_through(server):
    blocker = server.submit("hold")
    rows = "n\n" + "".join(f"{n}\n" for n in range(10_050))
    command = ["submit", "square", "--each", "-", "--after", blocker, "--tag", "long"]

    refused = server.cli(*command, input=rows + "\n-5\n")
    assert (refused.returncode, server.runs(tag="long")) == (2, [])
    assert "line 10053: The parameters do not fit the schema of square: `n`: -5" in refused.stderr

    sweep = server.cli(*command, input=rows).stdout.strip()
    exported = records(server.cli("results", sweep))
    assert [(each["row"] - 1, each["parameters"]["n"]) for each in exported] == [
        (n, n) for n in range(10_050)
    ]


def test_a_flag_takes_its_type_from_the_schema(server):
    run_id = server.cli("submit", "square", "-p", "n=007", "-p", "code=123", "--dry-run").stdout.strip()

    assert server.get(run_id)["parameters"] == {"n": 7, "code": "123"}
    assert "-p n: 'x' is not a whole number" in server.cli("submit", "square", "-p", "n=x").stderr


def test_others_text_is_harmless_in_a_spreadsheet_and_on_a_terminal(server, tmp_path):
    row = {"a": "=1+1", "b": " @x", "c": -5, "d": {"e": "\x1b]0;t\x07\x9b2J"}, "d.e": [1, "+"], "big": 2**70}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))

    shown = on_a_terminal(
        server, "submit", "echo", "--each", tmp_path / "rows.jsonl", "--wait", "--tag", "odd"
    )
    shown += on_a_terminal(server, "results", "--tag", "odd", "--format", "csv")

    assert ("1/1" in shown, "━" in shown, shown.count("0;t")) == (True, True, 4)
    assert not re.search("[\x07\x9b]|\x1b]", shown)
    (cells,) = csv.DictReader(io.StringIO(server.cli("results", "--tag", "odd", "--format", "csv").stdout))
    columns = ["a", "b", "c", '"d.e"', "big"]
    assert [cells[f"result.{name}"] for name in columns] == ["'=1+1", "' @x", "-5", '[1,"+"]', str(2**70)]
    assert records(server.cli("results", "--tag", "odd"))[0]["result"] == row


def test_the_readmes_sweep_works_as_written(tmp_path):
    page = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    first, second = re.findall(r"```sh\n(.*?)```", page.partition("## Run a template")[2], re.DOTALL)[:2]
    init, serve = (line.partition("#")[0].split()[1:] for line in first.splitlines())
    assert nexus(*init, cwd=tmp_path).returncode == 0
    assert "exists already" in nexus(*init, cwd=tmp_path).stderr

    with Server(tmp_path, *serve[1:], is_new=True) as server:
        variables = clean_environment(NEXUS_URL=server.url)
        done = subprocess.run(
            ["sh", "-c", second], cwd=tmp_path, env=variables, capture_output=True, text=True
        )

    assert "4 FAILED: ValueError: 45 years is beyond MAX_YEARS" in done.stderr
    table = list(csv.DictReader(io.StringIO((tmp_path / "results.csv").read_text())))
    assert [(row["stage"], float(row["result.median"]) > 0) for row in table] == [("COMPLETED", True)] * 12
