"""What people and algorithms write, from the command or the client to the run and back."""

import io
import socket
import subprocess

import pytest
from python_calamine import CalamineWorkbook

from nexus.client import Client
from tests.rules.test_workbooks import xlsx
from tests.support.manifests import template, write_manifests
from tests.support.nexus import NEXUS, clean_environment, nexus
from tests.support.processes import eventually


def ran(server, name, script, **spec):
    write_manifests(server.folder / "templates", template(name, script, **spec))
    eventually(lambda: name in server.template_names())
    return server.finished(server.submit(name))


def test_a_workbook_goes_in_and_another_comes_out(server, tmp_path):
    (tmp_path / "plan.xlsx").write_bytes(xlsx(May=[["n"], [1]], June=[["N", "Code"], [2**35, "007"]]))

    done = server.cli("submit", "square", "--each", tmp_path / "plan.xlsx", "--sheet", "June", "--wait")
    command = [NEXUS, "results", "last", "--format", "xlsx"]
    book = subprocess.check_output(command, env=clean_environment(NEXUS_URL=server.url))

    assert done.returncode == 0, done.stderr
    header, row = CalamineWorkbook.from_filelike(io.BytesIO(book)).get_sheet_by_index(0).to_python()
    cells = dict(zip(header, row, strict=True))
    wanted = {"row": 1, "parameters.n": 2**35, "parameters.code": "007", "result.square": str(2**70)}
    assert {name: cells[name] for name in wanted} == wanted


def test_a_variable_may_use_ours_and_cannot_replace_them(server):
    variables = {"NEXUS_RUN_ID": "mine", "OUT": "/out/$(NEXUS_RUN_ID)", "http_proxy": "http://127.0.0.1:9"}
    environment = {
        "environmentVariables": [{"name": name, "value": each} for name, each in variables.items()]
    }

    run = ran(server, "expands", 'echo "$OUT $NEXUS_RUN_ID $no_proxy"', runtimeEnvironment=environment)

    assert server.cli("logs", run["id"]).stdout == f"/out/{run['id']} {run['id']} localhost,127.0.0.1,::1\n"


def test_output_is_shown_as_a_terminal_would_leave_it(server):
    script = r"printf '\r10%%\r100%%\r\n\033[31mNo depot\033[0m\r\n'; exit 3"

    run = ran(server, "draws", script, fatal=[3])

    assert run["error"]["cause"] == "No depot"
    assert run["error"]["details"].endswith("\n100%\nNo depot")
    for flags in ([], ["--follow"]):
        assert server.cli("logs", run["id"][:13], *flags).stdout == "100%\nNo depot\n"


def test_a_server_on_loopback_is_called_past_the_proxy(server):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    variables = {"NEXUS_URL": server.url, "http_proxy": address, "no_proxy": "", "NO_PROXY": ""}

    assert nexus("list", environment=variables).returncode == 0
    assert "through the proxy" in nexus("list", "--url", "nexus.invalid", environment=variables).stderr


def test_a_short_id_works_wherever_an_id_does(server):
    sweep, (first,) = server.sweep("square", [{"n": 2}])
    short, parent = first[:13], server.submit("hold")
    child = server.submit("square", {"n": 3}, after=[short, first], parent=parent[:13])

    assert (server.finished(child)["after"], server.get(child[:13])["parent"]) == ([first], parent)
    assert first in server.cli("get", short).stdout
    assert child in server.cli("list", "--parent", parent[:13]).stdout
    assert first in server.cli("results", "--sweep", sweep[:8]).stdout
    for route in ("why", "result", "logs", "events"):
        assert server.http.get(f"/api/v1/runs/{short}/{route}").status_code == 200
    with Client(server.url) as client:
        assert [run.result() for run in client.as_completed([client.run(short)])] == [{"square": 4}]
    assert server.cli("cancel", parent[:13], short).stdout == "Runs cancelled: 1.\n"
    assert server.get(server.cli("retry", short).stdout.strip())["retryOf"] == first


@pytest.mark.parametrize(
    ("body", "value"),
    [('{"å": 1}'.encode("utf-16"), {"å": 1}), (b'{"a": Infinity}\n{"a": 1}\n', [{"a": 1e999}, {"a": 1}])],
)
def test_the_client_reads_a_result_as_an_export_does(server, body, value):
    run_id = server.submit("hold")
    address = server.variables_of(run_id)["NEXUS_RESULT_URL"]

    server.http.put(address, content=body, headers={"Content-Type": "application/json"})

    with Client(server.url) as client:
        assert client.run(run_id).result() == value
